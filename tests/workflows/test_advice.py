"""Advice as a vendor meets it: stored breaks, a skewed set of labels, and the commands of open rows."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from suites import only_standard
from world import VALUES, rows, write

import bench
from bench import testing as tiny
from bench.api.registry import PluginRegistry
from bench.metrics.audit import audit
from bench.metrics.tuning import tuning_recovered
from bench.records.schema import Tuning

PLUGINS = '''
import torch
import bench

class Negated(bench.Defense):
    """Release each matrix with its sign changed."""
    name = "negated"
    def protect(self, victim, context):
        key = bench.Scale(-torch.ones(1))
        matrices = bench.matrices(victim).items()
        return bench.Deployment(offloaded={name: bench.Offloaded(matrix, outputs=[key]) for name, matrix in matrices})

class Negate(bench.Attack):
    """Change the sign back."""
    name = "negate"
    needs = frozenset({bench.Need.RELEASE})
    aims = frozenset({"negated"})
    def run(self, target):
        replica = target.replica()
        replica.load({name: -disguised.public for name, disguised in target.offloaded.items()})
        return replica
'''


@pytest.fixture
def plugins(tmp_path):
    (tmp_path / "my plugins").mkdir()
    (path := tmp_path / "my plugins" / "signs.py").write_text(PLUGINS)
    return path


def test_a_break_that_only_the_results_folder_knows_counts_for_recommend_and_export(
    world, plugins, command, monkeypatch
):
    monkeypatch.setattr(PluginRegistry, "every", lambda plugins_of_kind: [plugins_of_kind.get("negated")])
    only_standard(monkeypatch, "private", "untrained")
    world.run("negated", "negate", "results", plugins=[plugins], limit=48, flops=1e9)
    found = bench.recommend(enclave_mb=1, plugins=[plugins], **world.settings())
    assert [(one.verdict, one.attack, one.figure) for one in found.candidates] == [("broken", "negate", 1)]
    assert (found.choice, found.best_so_far, found.export) == (None, None, None)
    status, _, err = command("export", "--defense", "negated", "--plugin", plugins, "--out", "out", *world.flags())
    assert (status, "negated is broken on this model: negate recovers 100%" in err) == (0, True)
    assert "is broken" not in command("export", "--defense", "darknetz", "--out", "other", *world.flags())[2]


def test_an_open_rows_commands_run_from_here_and_settle_their_doubts(world, plugins, command, monkeypatch, tmp_path):
    only_standard(monkeypatch, "private", "untrained", "ft-closed")
    Path("data").mkdir()
    files = {name: shutil.copy(getattr(world, name), "data") for name in ("queries", "eval_data")}
    (_, starved) = world.run("negated", "auto", "kept", plugins=[plugins], flops=4e7, **files)
    assert (starved.status, "Raise --flops" in starved.reason) == ("failed", True)
    assert str(tmp_path) not in Path("kept", "records", f"{starved.id}.json").read_text()

    def doubts():
        (cell,) = bench.leaderboard("kept", threat="1.5e-6s").overview.rows[0].cells
        return {doubt.missing.partition(":")[0]: doubt.command for doubt in cell.doubts}

    for doubt in ("failed", "given less than the threat"):
        assert command(*shlex.split(doubts()[doubt])[1:], "--wandb", "off")[0] == 0
        assert doubt not in doubts()
    assert list(doubts()) == ["no tested attack aims at its release"]
    assert not Path("results").exists()


class SayOneLabel(bench.Attack):
    """Answer with the same label whatever is asked."""

    name = "say-one-label"
    blind = True

    def run(self, target):
        weights = {name: torch.zeros(shape) for name, shape in target.anatomy.shapes.items()}
        weights[target.anatomy.token_matrix] += 1
        weights["model.norm.weight"] += 1
        weights[target.anatomy.head_matrix][target.codec.encode(VALUES[0])[-1]] += 1
        return weights


@pytest.fixture(scope="module")
def skewed(world, tmp_path_factory):
    """Settings under which 60% of the answers are one label, and the base only guesses among all eight."""
    folder = tmp_path_factory.mktemp("skewed")
    base = tiny.network()
    base.model.norm.weight.zero_()
    base.save_pretrained(folder / "base")
    tiny.tokenizer().save_pretrained(folder / "base")
    items = rows(range(500, 1000))
    common, rare = ([item for item in items if (item["answer"] == VALUES[0]) == wanted] for wanted in (True, False))
    return world.settings(base=folder / "base", eval_data=write(folder / "items.jsonl", common[:60] + rare[:40]))


def test_saying_the_commonest_label_steals_none_of_a_tuning_in_any_format(skewed, tmp_path):
    (record,) = bench.run("fully-secured", SayOneLabel(), out=tmp_path, **skewed)
    score = record.scores["eval-data"]
    assert (score.victim, score.chance, score.replica, score.base < 0.2) == (1, 0.6, 0.6, True)
    assert (record.metrics["tuning_recovered"], audit(record)) == (0, [])
    assert "| victim | base | chance | copy |" in bench.render_leaderboard(bench.leaderboard(tmp_path), "md")

    old = record.model_copy(
        deep=True, update={"schema_version": 2, "tuning": Tuning(basis="scores", rows=["eval-data"])}
    )
    old.metrics["tuning_recovered"], old.intervals["tuning_recovered"] = tuning_recovered(old.tuning, old.items, False)
    assert old.metrics["tuning_recovered"] == pytest.approx((0.6 - score.base) / (1 - score.base))
    bench.Store(tmp_path).put(old)
    assert bench.verify(tmp_path)[0].problems == []
    (row,) = bench.leaderboard(tmp_path).boards[0].rows
    assert (row.verdict, row.strongest.figure) == ("open", 0)


def test_recommend_and_the_leaderboard_show_one_utility(world, command, monkeypatch, tmp_path):
    monkeypatch.setattr(PluginRegistry, "every", lambda plugins_of_kind: [plugins_of_kind.get("teeslice")])
    only_standard(monkeypatch, "base", "base-fill")
    flags = ["--model", world.model, "--base", tiny.save(tmp_path / "base"), "--enclave-mb", 9, *world.flags()]
    (candidate,) = json.loads(command("recommend", *flags, "--json", "--wandb", "off")[1])["candidates"]
    assert (
        f"| {candidate['utility']:z.1%} | {candidate['secured_megabytes']:,.2f} |"
        in command("leaderboard", "--format", "md")[1]
    )


@pytest.mark.parametrize("file", ["eval_data", "queries"])
def test_a_run_on_another_of_the_users_files_clears_nothing(file, world, monkeypatch, tmp_path):
    monkeypatch.setattr(PluginRegistry, "every", lambda shelf: [shelf.get("fully-secured")])
    only_standard(monkeypatch, "private", "ft-closed")

    def choice(**changes):
        return bench.recommend(enclave_mb=1, out=tmp_path, threat="1.5e-6s", **world.settings(**changes)).choice

    assert choice(flops=5.94e8, query_tokens=None) == choice() == "fully-secured"
    assert choice(**{file: write(tmp_path / "other.jsonl", rows(range(700, 900)))}) is None
