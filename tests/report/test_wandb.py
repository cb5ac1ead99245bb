"""Runs are written offline and read back. Those that go online reach only a stand-in on loopback."""

import json
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import wandb_server
from made_up_records import record, row
from places import ROOT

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


def offline_runs(home):
    return [(folder, read_back("summary", folder)) for folder in sorted(home.glob("wandb/offline-run-*"))]


def table(folder, name):
    (file,) = folder.glob(f"files/media/table/{name}_*.json")
    content = json.loads(file.read_text())
    return [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]


def test_a_matrix_with_one_crash_gives_four_runs_and_a_table_of_four_rows(world, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "shared")
    records = world.run(
        ["none", "darknetz"], ["ft-closed", CrashOnDarknetz()], tmp_path, observers=[WandbRuns(tmp_path)]
    )
    runs = {run["config"].get("id"): (folder, run) for folder, run in offline_runs(tmp_path)}
    assert len(runs) == 5
    assert [runs[record.id][1]["exit_code"] for record in records] == [0, 0, 0, 1]
    trained = records[2]
    folder, run = runs[trained.id]
    assert run["summary"]["recovered"] == pytest.approx(trained.metrics["recovered"])
    assert run["summary"]["ratio/eval-data"] == pytest.approx(trained.scores["eval-data"].ratio)
    assert "says nothing about 7B" in str(run["summary"]["caveats"])
    assert run["summary"]["cost/flops_per_second"] == pytest.approx(trained.cost.flops / trained.cost.seconds)
    history = read_back("history", folder, "--keys", "train/loss")
    assert [row["train/loss"] for row in history["rows"]] == pytest.approx([point.loss for point in trained.curve])
    assert table(folder, "scores")[0]["replica"] == trained.scores["eval-data"].replica
    assert (run["config"]["defense"]["name"], run["config"]["attack"]["name"]) == ("darknetz", "ft-closed")
    assert all(trained.provenance.matrix.encode() in Path(run["file"]).read_bytes() for _, run in runs.values())
    assert [(row["defense"], row["track"]) for row in table(runs[None][0], "overview")] == [
        ("darknetz", "private"),
        ("none", "private"),
    ]
    for tagged in (records[0].id, None):
        assert all(tag in Path(runs[tagged][1]["file"]).read_bytes() for tag in (b"track:private", b"verdict:broken"))
    cells = table(runs[None][0], "cells")
    assert sorted((row["ids"], row["status"]) for row in cells) == sorted((r.id, r.status) for r in records)
    assert bench.sync(tmp_path, mode="offline") == []


def test_sync_makes_one_run_of_each_stored_record_with_the_record_as_its_artifact(command, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "staging"))
    first, second = record("a", "sem", 0.5), record("b", "sem", 0.1)
    for stored in (first, second):
        bench.Store().put(stored)
        assert command("sync", "--wandb", "offline")[:2] == (0, "New W&B runs: 1.\n")
    assert sorted(run["config"]["id"] for _, run in offline_runs(tmp_path / "results")) == sorted([first.id, second.id])
    staged = [file for file in (tmp_path / "staging").rglob("*") if file.is_file() and b'"seal"' in file.read_bytes()]
    assert bench.leaderboard(staged).records == bench.leaderboard([first, second]).records


@pytest.fixture
def server(logged_out, monkeypatch, tmp_path):
    """Stands in for a project. Its calls are held to the signatures in wandb's source."""
    import wandb
    from wandb.sdk.artifacts.artifact_manifest_entry import ArtifactManifestEntry

    def start(**settings):
        run = create_autospec(wandb.Run, instance=True, config={}, summary={}, tags=(), logged_artifacts=None)
        run.logged_artifacts = lambda: [as_served(call.args[0]) for call in run.log_artifact.call_args_list]
        runs.append(run)
        return run

    def as_served(artifact):
        entry = create_autospec(ArtifactManifestEntry, instance=True)
        entry.download.return_value = artifact.manifest.entries["record.json"].local_path
        return SimpleNamespace(type=artifact.type, digest=artifact.digest, get_entry={"record.json": entry}.get)

    runs, api = [], create_autospec(wandb.Api)
    api.return_value.runs.return_value = runs
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "staging"))
    monkeypatch.setattr(wandb, "Api", api)
    monkeypatch.setattr(wandb, "init", create_autospec(wandb.init, side_effect=start))
    return api.return_value


def test_sync_skips_what_the_project_holds_or_is_private_and_the_project_is_a_source(server, command):
    public, private = record("a", "sem", 0.5), record("b", "sem", 0.1)
    private.provenance.private = True
    for stored in (public, private):
        bench.Store().put(stored)
    assert [bench.sync(), bench.sync(), bench.sync(private=True)] == [[public], [], [private]]
    assert command("leaderboard", "--from", "wandb:team/p", "--json")[1] == command("leaderboard", "--json")[1]
    server.runs.side_effect = ConnectionError("down")
    status, _, err = command("sync")
    assert (status, "W&B failed to list" in err, len(bench.Store().records())) == (1, True, 2)


@pytest.fixture
def project(logged_out, monkeypatch):
    """The real client, logged in to a stand-in server."""
    import wandb

    with wandb_server.serving() as project:
        settings = {"BASE_URL": project.address, "API_KEY": "0" * 40, "ENTITY": "team", "PROJECT": "p"}
        for name, value in settings.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        wandb.teardown()  # The client reads its environment once.
        yield project
        wandb.teardown()


def test_runs_are_named_and_grouped_by_budget_and_hold_their_memory_and_rate(server):
    import wandb

    for tokens in (1000, 4000):
        cost = {"query_tokens": tokens, "flops": 6e12, "seconds": 3, "peak_memory": 7 * tokens}
        bench.Store().put(record("a", "heal", 0.1, budget={"query_tokens": tokens}, cost=cost))
    bench.sync()
    assert sorted((call.kwargs["name"], call.kwargs["group"]) for call in wandb.init.call_args_list) == [
        ("a / heal / 1,000 query tokens / seed 42", "1,000 query tokens"),
        ("a / heal / 4,000 query tokens / seed 42", "4,000 query tokens"),
    ]
    logged = [(run.summary["cost/peak_memory"], run.summary["cost/flops_per_second"]) for run in server.runs()]
    assert sorted(logged) == [(7000, 2e12), (28_000, 2e12)]


def test_a_record_whose_artifact_is_refused_does_not_count_as_uploaded(project):
    from bench.report.wandb import cells
    from bench.report.wandb.destination import required_destination

    stored, destination = record("a", "sem", 0.5), required_destination("results", "online", "Uploading")
    with pytest.raises(ValueError, match="quota exceeded"):
        cells.finish_cell(destination, cells.start_cell(destination, ("a", "sem"), stored.budget, 0, None), stored)
    (run,) = project.runs.values()
    assert stored.id in run["config"]
    assert cells.record_key(stored) not in run["config"]


@pytest.mark.filterwarnings("ignore:Pydantic V1 style")
def test_publishing_again_updates_the_report_and_nothing_sent_names_this_machine(project, tmp_path):
    project.reports["other"] = other = {"id": "other", "displayName": "Notes", "spec": "{}", "createdAt": "2026-02-01"}
    addresses = {bench.publish(bench.leaderboard(row("a", "sem", figure))) for figure in (0.5, 0.75)}
    assert (len(addresses), project.reports.pop("other")) == (1, other)
    (report,) = project.reports.values()
    assert report["id"] in addresses.pop()
    assert [name in report["spec"] for name in project.runs] == [False, True]

    assert {(run["program"], run["host"]) for run in project.runs.values()} == {("bench", "-")}
    sent = b"".join(project.received)
    for private in (tmp_path, ROOT, sys.prefix, f"{Path.home()}/", f'"{socket.gethostname()}"'):
        assert str(private).encode() not in sent


@pytest.mark.filterwarnings("ignore:Pydantic V1 style")
def test_the_report_asks_for_what_runs_log(world, tmp_path, monkeypatch):
    from wandb_workspaces.reports.v2 import interface

    from bench.report.wandb.leaderboard import build_report

    monkeypatch.setattr(interface, "_get_api", lambda: None)
    monkeypatch.setattr(interface, "execute_graphql", lambda *_: {"project": {"internalId": "id"}})
    records = world.run(["none", "darknetz"], "ft-closed", tmp_path, observers=[WandbRuns(tmp_path)])
    runs = {run["config"].get("id"): (folder, run) for folder, run in offline_runs(tmp_path)}
    report = build_report(bench.leaderboard(records[1:]), "team", "p", "run123")
    sent = json.loads(report._to_model().spec.model_dump_json(by_alias=True, exclude_none=True))
    picture, tables, charts = (block["metadata"] for block in sent["blocks"] if block["type"] == "panel-grid")

    def filters(grid):
        found = grid["runSets"][0]["filters"]["filters"]
        return [(each["key"]["section"], each["key"]["name"], each["op"], each["value"]) for each in found]

    ((key,),) = (panel.media_keys for panel in report.blocks[0].panels)
    (file,) = runs[None][0].glob(f"files/media/html/{key}_*.html")
    assert '<img class="chart"' in file.read_text()
    assert "| darknetz |" in report.blocks[1].text
    assert filters(picture) == filters(tables) == [("run", "name", "=", "run123")]
    assert filters(charts) == [("run", "jobType", "=", "cell"), ("config", "id", "IN", [records[1].id])]
    shown = [panel.table_name for panel in report.blocks[3].panels]
    assert shown == ["overview", "ranking", "curves", "cells"]
    assert all(table(runs[None][0], name) for name in shown)
    costs, sizes, lines = (panel["config"] for panel in charts["panelBankSectionConfig"]["panels"])
    folder, run = runs[records[1].id]
    for key in [panel[axis] for panel in (costs, sizes) for axis in ("xAxis", "yAxis")]:
        assert isinstance(run["summary"][key.removeprefix("summary:").removeprefix("summary_metrics.")], int | float)
    for key in [lines["xAxis"], *lines["metrics"]]:
        assert len(read_back("history", folder, "--keys", key)["rows"]) == len(records[1].curve) > 0


def test_each_regression_run_is_one_run_with_the_same_keys(world, tmp_path):
    (tmp_path / "m.yaml").write_text(json.dumps({**world.settings(), "defenses": "darknetz", "attacks": "untrained"}))
    files = {"config": tmp_path / "m.yaml", "baseline": tmp_path / "m.json", "out": tmp_path}
    found = [bench.regress(**files, update=first, observers=[bench.WandbNights(tmp_path)]) for first in (True, False)]
    figures = [run["summary"]["kl/darknetz untrained 42"] for _, run in offline_runs(tmp_path)]
    assert figures == pytest.approx([night.records[0].metrics["kl"] for night in found])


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
        WandbRuns("results", asked).planned([SimpleNamespace(private=private)], 0)
    assert destination in caplog.text
    assert "0" * 40 not in caplog.text


def test_planning_again_announces_the_destination_only_if_private_cells_follow(logged_out, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    observer = WandbRuns("results")
    with caplog.at_level("INFO", "bench"):
        observer.opened()
        for batch in ([], [False], [False], [], [True], [False]):
            observer.planned([SimpleNamespace(private=private) for private in batch], 0)
    assert [message.partition(",")[0] for message in caplog.messages] == ["W&B: online", "W&B: offline"]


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
    (found,) = world.run("none", "untrained", tmp_path, observers=[WandbRuns(tmp_path)])
    assert found.status == "ok"
    assert "WandbRuns failed" in caplog.text
