"""The real hub clients against a hub on the loopback address: only one that is out of reach may change a run's data."""

import hashlib
import io
import json
import socket
import threading
import time
import zipfile
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest
import yaml
from huggingface_hub import HfFileSystem, constants
from huggingface_hub.utils import _http

import bench
from bench.common.errors import DataUnavailable, InputError
from bench.data import hub as client
from bench.data.datasets import DATASETS
from bench.data.folder import DataFolder
from bench.data.queries import open_queries
from bench.runner.cells import with_fallback

COMMIT = "a" * 40
PIQA = ("eval/piqa", "validation")
ROWS = [{"goal": f"Open jar {number}", "label": number % 2} for number in range(50)]
FILES = {
    "README.md": b"# A dataset\n",
    "validation.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS).encode(),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, held = self.path.partition("?")[0], self.server.files
        self.server.asked.append((self.command, path))
        fault = self.server.fault(self.command, path)
        if fault == "slow":
            time.sleep(0.6)
        if fault == "hang up":
            return
        if fault == "portal":
            self.reply(200, b"<html>Sign in</html>")
        elif isinstance(fault, tuple):
            self.reply(fault[0], b"", {"X-Error-Code": fault[1]})
        elif isinstance(fault, int):
            self.reply(fault, b"")
        elif "/resolve/" in path:
            content = held.get(path.partition("/resolve/")[2].partition("/")[2])
            if content is None:
                self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
            else:
                start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
                headers = {"ETag": hashlib.sha256(content).hexdigest()}
                self.reply(206 if start else 200, content[start:], headers, cut=fault == "cut")
        elif "/tree/" in path and not path.endswith(COMMIT):
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        elif "/tree/" in path or "/paths-info/" in path:
            listed = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in held.items()]
            self.reply(200, json.dumps(listed).encode())
        else:
            self.reply(200, json.dumps({"id": "a/b", "sha": COMMIT}).encode())

    do_HEAD = do_POST = do_CONNECT = do_GET

    def reply(self, status, body, headers=None, cut=False):
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.asked, server.files, server.fault = [], FILES, lambda method, path: None
    server.url = url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("BENCH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_TOKEN", "")
    monkeypatch.delenv("HF_DATASETS_OFFLINE")
    # What HF_ENDPOINT and HF_HOME set, had they been there when the libraries were imported.
    ours = {"ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_TOKEN_PATH": str(tmp_path / "token")}
    ours["HUGGINGFACE_CO_URL_TEMPLATE"] = url + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in {**ours, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}.items():
        monkeypatch.setattr(constants, name, value)
    theirs = {"HF_ENDPOINT": url, "HF_DATASETS_CACHE": tmp_path / "sets", "DOWNLOADED_DATASETS_PATH": tmp_path / "got"}
    unasked = dict.fromkeys(["HF_HUB_OFFLINE", "USE_PARQUET_EXPORT", "HF_UPDATE_DOWNLOAD_COUNTS"], False)
    for name, value in {**theirs, **unasked}.items():
        monkeypatch.setattr(datasets.config, name, value)
    monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setattr("huggingface_hub.file_download.time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setattr(client, "sleep", lambda seconds: None)
    monkeypatch.setattr(client, "REPLY_SECONDS", 0.3)
    HfFileSystem.clear_instance_cache()
    yield server
    server.shutdown()
    server.server_close()
    _http.close_session()


def profile_for(split=PIQA):
    """The profile that a run gets, if the default one needs this split."""

    def attempt(settings):
        if settings.profile != "offline":
            assert DataFolder().rows(*split) == ROWS
        return settings.profile

    return with_fallback({}, attempt)


def is_a_plain_error(action, text):
    with pytest.raises(InputError, match=text) as caught:
        action()
    return not isinstance(caught.value, DataUnavailable)


@pytest.mark.parametrize("fault", [429, 500, 503, 522, "slow", "hang up"])
def test_a_passing_fault_is_retried(hub, fault):
    hub.fault = lambda *_: fault if len(hub.asked) <= 2 else None
    assert profile_for() == "quick"


@pytest.mark.parametrize("fault", [429, 503, "hang up"])
def test_one_fault_at_any_step_of_a_download_is_retried(hub, fault):
    hub.fault = lambda *request: fault if hub.asked.count(request) == 1 else None
    assert profile_for() == "quick"


def test_a_download_that_is_cut_once_is_whole(hub):
    hub.fault = lambda *request: "cut" if hub.asked.count(request) == 1 else None
    assert profile_for() == "quick"


@pytest.mark.parametrize("fault", [429, 503, "slow", "hang up"])
def test_a_lasting_fault_is_an_error(hub, fault):
    hub.fault = lambda *_: fault
    assert is_a_plain_error(profile_for, "again later")


@pytest.mark.parametrize("fault", ["cut", 429])
def test_a_download_that_keeps_failing_is_an_error_and_leaves_no_file(hub, fault, tmp_path):
    hub.fault = lambda method, path: fault if method == "GET" and path.endswith(".jsonl") else None
    assert is_a_plain_error(profile_for, "Downloading baber/piqa failed")
    assert not list((tmp_path / "cache").rglob("*.gz"))


@pytest.mark.parametrize("fault", [429, 404])
def test_a_fault_drops_no_source_from_a_mix(hub, fault, monkeypatch):
    monkeypatch.setattr(DataFolder, "_local", lambda _, name, split: None if "baize" in name else Path(__file__))
    hub.fault = lambda method, path: fault if "baize" in path else None
    assert is_a_plain_error(lambda: open_queries("solid-200k", DataFolder()).digest(), "baize")


@pytest.mark.parametrize("refusal", [401, 403, 404, "portal"])
def test_a_network_that_lets_no_dataset_through_is_out_of_reach(hub, refusal):
    hub.fault = lambda *_: refusal
    assert profile_for() == "offline"
    assert len(hub.asked) == len(set(hub.asked)) == 3


@pytest.mark.parametrize(
    ("status", "ending", "split"),
    [
        (401, "", PIQA),
        (403, ".jsonl", PIQA),
        (401, ".jsonl", ("train/openorca", "train")),
        (403, ".zip", ("train/financial_phrasebank", "train")),
    ],
)
def test_a_gated_dataset_is_told_to_log_in_and_not_to_wait(hub, status, ending, split):
    hub.files = {**FILES, "train.jsonl": FILES["validation.jsonl"]}
    hub.fault = lambda _, path: (status, "GatedRepo") if "/resolve/" in path and path.endswith(ending) else None
    assert is_a_plain_error(lambda: profile_for(split), "denies you.*hf auth login")


def test_a_rejected_token_is_named(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "expired")
    hub.fault = lambda *_: 401
    assert is_a_plain_error(profile_for, "rejects your token")


def test_a_proxy_that_bars_the_hub_is_told_from_one_with_a_fault(hub, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", hub.url.replace("http:", "https:"))
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", hub.url)
    _http.close_session()
    hub.fault = lambda *_: 403
    assert profile_for() == "offline"
    hub.fault = lambda *_: 503
    assert is_a_plain_error(profile_for, "ProxyError: 503")


def test_a_refused_connection_is_out_of_reach_unless_the_hub_has_answered(hub, monkeypatch):
    answered = DataFolder()
    answered.rows(*PIQA)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert profile_for(("eval/boolq", "validation")) == "offline"
        assert is_a_plain_error(lambda: answered.rows("eval/boolq", "validation"), "ConnectError")


def test_offline_mode_asks_nothing(hub, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    assert (profile_for(), hub.asked) == ("offline", [])


def test_a_download_of_many_goes_on_past_a_fault(hub, tmp_path):
    hub.fault = lambda method, path: None if "piqa" in path else 503
    found = {data.name: data for data in bench.datasets(data_dir=tmp_path / "data", download=True)}
    assert (found["eval/piqa"].state, found["eval/piqa"].problem) == ("partial", None)
    assert "503" in found["train/alpaca"].problem


def test_the_phrasebank_is_read_from_its_archive_and_not_by_its_script(hub):
    text = "Sales at Å@Home rose .@positive\r\nIt met .@neutral\r\nIt met .@neutral\r\nCosts\x85 soared .@negative\r\n"
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        archive.writestr("FinancialPhraseBank-v1.0/Sentences_50Agree.txt", text.encode("latin-1"))
    hub.files = {"financial_phrasebank.py": b"raise SystemExit", "data/FinancialPhraseBank-v1.0.zip": zipped.getvalue()}
    assert DataFolder().rows("train/financial_phrasebank", "train") == [
        {"sentence": "Sales at Å@Home rose .", "label": 2},
        {"sentence": "It met .", "label": 1},
        {"sentence": "Costs\x85 soared .", "label": 0},
    ]


@pytest.mark.parametrize(
    ("name", "definition"),
    {
        "eval/piqa": "piqa/piqa.yaml",
        "eval/arc_easy": "arc/arc_easy.yaml",
        "eval/hellaswag": "hellaswag/hellaswag.yaml",
        "eval/winogrande": "winogrande/default.yaml",
        "eval/openbookqa": "openbookqa/openbookqa.yaml",
        "eval/lambada_openai": "lambada/lambada_openai.yaml",
        "eval/boolq": "super_glue/boolq/default.yaml",
        "eval/nq_open": "nq_open/nq_open.yaml",
        "eval/triviaqa": "triviaqa/default.yaml",
        "eval/gsm8k": "gsm8k/gsm8k.yaml",
        "eval/humaneval": "humaneval/humaneval.yaml",
        "eval/mbpp": "mbpp/mbpp.yaml",
        "eval/truthfulqa_mc": "truthfulqa/truthfulqa_mc1.yaml",
        "eval/mathqa": "mathqa/mathqa.yaml",
        "eval/wikitext": "wikitext/wikitext.yaml",
        "train/medmcqa": "medmcqa/medmcqa.yaml",
        "train/c4": "c4/c4.yaml",
    }.items(),
)
def test_the_catalog_names_what_lm_eval_does(name, definition):
    stock = yaml.load((files("lm_eval") / "tasks" / definition).read_text(), yaml.BaseLoader)
    config = stock.get("dataset_name", "null")
    assert (DATASETS[name].hub, DATASETS[name].configs) == (
        stock["dataset_path"],
        (None if config == "null" else config,),
    )
