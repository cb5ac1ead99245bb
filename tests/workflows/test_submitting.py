"""From `bench new` to a verified entry on a leaderboard."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from places import ROOT

import bench
from bench.records.seal import sealed

EXAMPLE = ROOT / "examples" / "largest"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Two new packages and the example, installed by pip into a folder that is on the path for this module."""
    home = tmp_path_factory.mktemp("packages")
    folders = [bench.new(kind, name, home / name) for kind, name in [("defense", "My_Ends"), ("attack", "2nd-try")]]
    folders.append(shutil.copytree(EXAMPLE, home / "example", ignore=shutil.ignore_patterns("__pycache__")))
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", home / "site", *folders], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(home / "site")
        yield home, folders


@pytest.fixture(scope="module")
def entry(installed, world):
    home, _ = installed
    done = bench.submit("my-ends", to=home / "leaderboards", out=home / "results", **world.settings())
    return done.path


def test_each_package_passes_its_own_tests(installed):
    home, folders = installed
    environment = {**os.environ, "PYTHONPATH": str(home / "site")}
    tests = [sys.executable, "-m", "pytest", "-q", *(next(folder.glob("test_*.py")) for folder in folders)]
    done = subprocess.run(tests, cwd=home, env=environment, capture_output=True, text=True)
    assert "7 passed" in done.stdout, done.stdout


def test_the_example_runs_against_the_new_attack(installed, world, tmp_path):
    attacks = ["untrained", "2nd-try:lr=0.01"]
    same_kind_of_text = {"queries": "nightly-text", "prose": "nightly-text", "query_length": 64}
    floor, trained = world.run("largest:share=0.25", attacks, tmp_path, flops=1e9, **same_kind_of_text)
    assert floor.price["secured_parameters"] == 3 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 64) / 4
    assert trained.metrics["kl"] < floor.metrics["kl"] / 2


@pytest.mark.parametrize(
    ("name", "message"), [("solid", "already a plugin"), ("../x", "can't name"), ("ours", "holds files")]
)
def test_new_overwrites_and_shadows_nothing(name, message, command, tmp_path):
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours" / "README.md").write_text("mine")
    status, _, err = command("new", "defense", name)
    assert (status, message in err, (tmp_path / "ours" / "README.md").read_text()) == (2, True, "mine")


def test_an_entry_verifies_and_is_ranked(entry, command):
    assert command("verify", entry.parents[1])[0] == 0
    (board,) = json.loads(command("leaderboard", "--from", entry.parents[1], "--json")[1])["boards"]
    (claim,) = json.loads(entry.read_text())["claims"]
    assert [(row["defense"], row["rank"]) for row in board["rows"]] == [("my-ends", 1)]
    assert board["rows"][0]["strongest"]["recovered"] == claim["recovered"]


def numbers(value, path=()):
    if isinstance(value, dict | list):
        keys = value if isinstance(value, dict) else range(len(value))[:1]
        for key in keys:
            yield from numbers(value[key], (*path, key))
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield path


def edited(entry, path, to, reseal=False, change=lambda value: value - 0.25):
    content = holder = json.loads(entry.read_text())
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = change(holder[path[-1]])
    if reseal:
        records = [sealed(record) for record in content.pop("records")]
        content = {**sealed(content), "records": records}
    to.write_text(json.dumps(content))
    return to


def test_any_edited_number_fails_verify_but_reformatting_does_not(entry, command, tmp_path):
    paths = list(numbers(json.loads(entry.read_text())))
    assert len(paths) > 30
    for path in paths:
        (checked,) = bench.verify(edited(entry, path, tmp_path / "edited.json"))
        assert checked.problems, path
    assert command("verify", "edited.json")[0] == 1
    (tmp_path / "saved.json").write_text(
        json.dumps(json.loads(entry.read_text()), indent=4), "utf-8-sig", newline="\r\n"
    )
    assert command("verify", "saved.json")[0] == 0


@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        (("claims", 0, "recovered"), lambda value: value - 0.1, "the claim's recovered"),
        (("records", 0, "metrics", "recovered"), lambda value: value - 0.1, "metrics.recovered is"),
        (("records", 0, "intervals", "recovered", 1), lambda value: value + 0.1, "intervals.recovered is"),
        (("records", 0, "scores", "eval-data", "replica"), lambda value: value + 0.1, "scores.eval-data.replica is"),
        (
            ("records", 0, "items", "eval-data", "replica", 0),
            lambda value: float(value < 0.5),
            "scores.eval-data.replica is",
        ),
        (("records", 0, "cost", "flops"), lambda value: 9e9, "over its budget"),
        (("records", 0, "attack", "params", "init"), lambda value: "model", "untrained was run as untrained:init"),
        (("records",), lambda records: records[1:3], "it lacks ft-all"),
    ],
)
def test_figures_are_recomputed_even_under_a_forged_seal(path, change, message, entry, tmp_path):
    (checked,) = bench.verify(edited(entry, path, tmp_path / "forged.json", True, change))
    assert message in "\n".join(checked.problems)
    with pytest.raises(bench.InputError, match="no records"):
        bench.leaderboard(checked.path)


def test_a_rerun_catches_what_the_items_cant_show(entry, world, command, tmp_path):
    shutil.copytree(world.model.parent, tmp_path, dirs_exist_ok=True)
    cell = json.loads(entry.read_text())["ids"][0]
    assert command("verify", entry, "--cell", cell)[0] == 0
    edited(entry, ("records", 0, "metrics", "kl"), tmp_path / "forged.json", True, lambda value: 2 * value)
    assert command("verify", "forged.json")[0] == 0
    status, out, _ = command("verify", "forged.json", "--cell", cell[:6])
    assert (status, "rerun: kl is" in out) == (1, True)


def test_a_plugin_that_fails_its_checks_gets_no_run_and_no_entry(world, command, tmp_path):
    status, out, _ = command("submit", "--attack", "ft-closed:lr=0", "--wandb", "off", *world.flags())
    assert (status, "No entry was written" in out) == (1, True)
    assert not list(tmp_path.rglob("*.json"))


def test_verify_never_passes_on_nothing_or_on_a_bare_record_among_the_entries(entry, command, tmp_path):
    (folder := tmp_path / "leaderboards" / "entries" / "team").mkdir(parents=True)
    assert command("verify")[0] == 2
    (folder / "bare.json").write_text(json.dumps(json.loads(entry.read_text())["records"][0]))
    assert command("verify")[0] == 1


def test_a_rerun_loads_no_task_file_that_a_record_names(entry, tmp_path):
    def name_a_file(records):  # All of them name it, or the entry would be refused as incomplete before any rerun.
        for record in records:
            record["provenance"]["settings"]["tasks"] = "mine.yaml,piqa"
        return records

    with pytest.raises(bench.InputError, match="can run code"):
        bench.verify(edited(entry, ("records",), tmp_path / "forged.json", True, name_a_file), rerun=True)
