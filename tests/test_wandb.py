"""Runs are written offline and read back. No test goes online."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

import bench
from bench import InputError, WandbRuns


class CrashOnDarknetz(bench.Attack):
    name = "crash"

    def run(self, target):
        if target.secured:
            raise RuntimeError("planted")
        return target.replica()


def read_back(kind, folder, *flags):
    command = [sys.executable, "-m", "wandb", "leet", kind, str(folder), *flags]
    return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def test_a_matrix_with_one_crash_gives_four_runs(world, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "shared")
    records = world.run(
        ["none", "darknetz"], ["ft-closed", CrashOnDarknetz()], tmp_path, observers=[WandbRuns(tmp_path)]
    )
    folders = list((tmp_path / "wandb").glob("offline-run-*"))
    runs = {run["config"]["id"]: (folder, run) for folder in folders for run in [read_back("summary", folder)]}
    assert [runs[record.id][1]["exit_code"] for record in records] == [0, 0, 0, 1]
    trained = records[2]
    folder, run = runs[trained.id]
    assert run["summary"]["recovered"] == pytest.approx(trained.metrics["recovered"])
    assert run["summary"]["ratio/eval-data"] == pytest.approx(trained.scores["eval-data"].ratio)
    history = read_back("history", folder, "--keys", "train/loss")
    assert [row["train/loss"] for row in history["rows"]] == pytest.approx([point.loss for point in trained.curve])
    (table,) = folder.glob("files/media/table/*.json")
    assert json.loads(table.read_text())["data"][0][:2] == ["eval-data", trained.scores["eval-data"].victim]


@pytest.mark.parametrize(
    ("environment", "asked", "private", "destination"),
    [
        ({}, None, False, "offline, in"),
        ({"WANDB_MODE": "online"}, None, False, "not logged in"),
        ({"WANDB_API_KEY": "0" * 40}, None, False, "online, to your default entity/semiopen-bench"),
        ({"WANDB_API_KEY": "0" * 40, "WANDB_ENTITY": "team", "WANDB_PROJECT": "p"}, None, False, "online, to team/p"),
        ({"WANDB_API_KEY": "0" * 40}, None, True, "is your own"),
        ({"WANDB_API_KEY": "0" * 40}, "online", True, "online, to"),
        ({"WANDB_API_KEY": "0" * 40, "WANDB_MODE": "offline"}, None, False, "offline, in"),
        ({"WANDB_MODE": "disabled"}, None, False, "W&B: off"),
        ({"WANDB_DIR": "elsewhere"}, None, False, "in elsewhere/wandb"),
    ],
)
def test_the_destination(environment, asked, private, destination, logged_out, monkeypatch, caplog):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with caplog.at_level("INFO", "bench"):
        WandbRuns("results", asked).planned([SimpleNamespace(id="a", setup=SimpleNamespace(private=private))], 0)
    assert destination in caplog.text
    assert "0" * 40 not in caplog.text


@pytest.fixture
def logged_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_ENTITY", "WANDB_PROJECT", "WANDB_DIR", "WANDB_BASE_URL"):
        monkeypatch.delenv(name, raising=False)


def test_asking_for_online_without_a_login_is_an_error_and_not_a_prompt(logged_out, tmp_path):
    with pytest.raises(InputError, match="wandb login"):
        WandbRuns(mode="online")
    (tmp_path / "netrc").write_text(f"machine api.wandb.ai\n  login user\n  password {'0' * 40}\n")
    WandbRuns(mode="online")


def test_a_wandb_failure_costs_no_result(world, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("wandb.init", lambda **_: 1 / 0)
    (record,) = world.run("none", "untrained", tmp_path, observers=[WandbRuns(tmp_path)])
    assert record.status == "ok"
    assert "WandbRuns failed" in caplog.text
