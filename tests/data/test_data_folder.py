import datetime
import gzip
import json
from types import SimpleNamespace

import pytest

from bench.common.cache_kinds import UserCache
from bench.common.errors import InputError
from bench.common.memo import disk_cached
from bench.data import python_text
from bench.data.datasets import DATASETS
from bench.data.folder import DataFolder
from bench.data.hub import Hub, HubFault

ROWS = [{"goal": "Öffne the jar", "label": 0}, {"goal": "Dry a cup", "label": 1}]
PIQA = ("eval/piqa", "validation")


def put(folder, content):
    path = folder / "eval/piqa/validation.jsonl.gz"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content.encode()))
    return path


def lines(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def hub(cache, monkeypatch):
    """A stand-in for the hub, which serves `hub.rows()` and notes each request in `hub.calls`."""
    fake = SimpleNamespace(calls=[], rows=lambda: ROWS)

    def load_dataset(path, config, split, streaming):
        fake.calls.append((path, config, split, streaming))
        return fake.rows()

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    monkeypatch.setattr(Hub, "why_unreachable", lambda *_: None)
    return fake


def test_the_folder_comes_before_the_hub(tmp_path, hub):
    put(tmp_path, lines(ROWS[:1]))
    data = DataFolder(tmp_path)
    assert (data.rows(*PIQA), data.present(*PIQA), data.partial(*PIQA)) == (ROWS[:1], True, True)
    assert hub.calls == []


def test_the_digest_follows_the_rows_alone(tmp_path):
    data = DataFolder(tmp_path)
    put(tmp_path, lines(ROWS))
    first = data.digest(*PIQA)
    put(tmp_path, "\ufeff" + lines([dict(reversed(row.items())) for row in ROWS], ensure_ascii=False) + "\r\n")
    assert data.digest(*PIQA) == first
    put(tmp_path, lines([ROWS[0], {**ROWS[1], "label": 0}]))
    assert data.digest(*PIQA) != first
    put(tmp_path, lines(ROWS * 919))
    assert not data.partial(*PIQA)


def test_an_implicit_download_goes_to_the_cache_once(tmp_path, hub, cache):
    folder = tmp_path / "data"
    folder.mkdir()
    assert not DataFolder(folder).present(*PIQA)
    assert DataFolder(folder).rows(*PIQA) == ROWS
    assert DataFolder(folder).path(*PIQA).is_relative_to(cache)
    assert list(folder.iterdir()) == []
    assert DataFolder(folder).download(*PIQA) == folder / "eval/piqa/validation.jsonl.gz"
    assert hub.calls == [("baber/piqa", None, "validation", False)]


def test_a_missing_folder_is_made_only_on_request(tmp_path, hub):
    with pytest.raises(InputError, match="does not exist"):
        DataFolder(tmp_path / "new")
    assert DataFolder(tmp_path / "new", create=True).download(*PIQA).is_relative_to(tmp_path / "new")


def test_hub_layouts_become_ours(hub):
    data = DataFolder(None)
    hub.rows = lambda: [{"input": "q", "target": "a"}]
    assert [row["task"] for row in data.rows("eval/bbh", "test")] == list(DATASETS["eval/bbh"].configs)
    data.rows("train/mmlu_aux", "train")
    assert hub.calls[-1] == ("cais/mmlu", "all", "auxiliary_train", False)
    hub.rows = lambda: [{"chat_sample": origin, "dataset_origin": origin} for origin in ("quora", "medical")]
    assert data.rows("train/baize_medical", "train") == [{"chat_sample": "medical"}]
    with pytest.raises(HubFault, match="none of the rows"):
        data.rows("train/baize_stackoverflow", "train")


def test_a_huge_set_is_streamed_up_to_its_cap(hub):
    hub.rows = lambda: iter(lambda: {"text": "a", "timestamp": datetime.date(2019, 4, 1)}, None)
    assert len(DataFolder(None).rows("train/c4", "train")) == DATASETS["train/c4"].cap
    assert hub.calls == [("allenai/c4", "en", "train", True)]


def test_a_broken_download_leaves_no_file(hub, cache):
    def rows():
        yield ROWS[0]
        raise ConnectionError("reset")

    hub.rows = rows
    with pytest.raises(HubFault, match="reset"):
        DataFolder(None).rows(*PIQA)
    assert [path for path in cache.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize(("content", "cause"), [('{"a": 1}\n{"a"\n', "line 2"), ("\n", "no rows")])
def test_a_damaged_file_is_named(tmp_path, content, cause):
    path = put(tmp_path, content)
    with pytest.raises(InputError, match=cause):
        DataFolder(tmp_path).digest(*PIQA)
    path.write_bytes(gzip.compress(lines(ROWS).encode())[:-12])
    with pytest.raises(InputError, match=r"validation\.jsonl\.gz can't be read"):
        DataFolder(tmp_path).rows(*PIQA)


def test_a_damaged_cache_file_is_named_and_recomputed(cache, caplog):
    kind = UserCache.ASKED
    assert disk_cached(kind, "key", lambda: "first") == disk_cached(kind, "key", lambda: "second") == "first"
    path = cache / "asked/key.json"
    path.write_text(path.read_text().replace("first", "wrong"))
    assert disk_cached(kind, "key", lambda: "third") == "third"
    assert str(path) in caplog.text


def test_pythons_prose_is_plentiful_and_its_splits_share_nothing():
    splits = {name: python_text.paragraphs(name) for name in python_text.SHARES}
    everything = [paragraph for paragraphs in splits.values() for paragraph in paragraphs]
    assert len(set(everything)) == len(everything)
    assert len(splits["tasks"]) >= 1400
    assert sum(map(len, splits["queries"])) > 1_600_000

    def openings(name):
        return {tuple(words[:12]) for words in map(str.split, splits[name]) if len(words) >= 12}

    assert openings("queries").isdisjoint(openings("tasks") | openings("fidelity"))
