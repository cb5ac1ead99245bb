"""`bench regress` on a matrix of one's own, with faults planted in the code."""

import json
import shutil

import pytest
import yaml
from bench.defenses.partition import sap_dp

import bench
from bench.common.files import leaderboards_folder
from bench.records.built_in import built_in
from bench.runner.settings import read_config
from bench.workflows.regress.baseline import read_baseline


@pytest.fixture(scope="module")
def made(world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("regress")
    matrix = {"defenses": ["sap-dp"], "attacks": ["untrained", "ft-closed:lr=1e-2"]}
    (folder / "mine.yaml").write_text(yaml.safe_dump({**world.settings(), **matrix}))
    assert bench.regress(
        config=folder / "mine.yaml", baseline=folder / "mine.json", update=True, out=folder / "out"
    ).passed
    return folder


@pytest.fixture
def regress(made, command, tmp_path):
    """With the first run's results in the store, which must not be used."""
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)

    def run(*flags):
        files = ["--config", "mine.yaml", "--baseline", "mine.json", "--out", "out"]
        status, out, _ = command("regress", *files, "--wandb", "off", "--json", *flags)
        return status, {move["what"] for move in json.loads(out)["moves"]}

    return run


def test_unchanged_code_passes(regress):
    assert regress() == (0, set())


def test_noise_off_fails_until_it_is_accepted(regress, monkeypatch):
    monkeypatch.setattr(sap_dp.LaplaceNoise, "__call__", lambda self, logits, generator: logits)
    status, moved = regress("--attack", "untrained")
    assert (status, "price.kl" in moved) == (1, True)
    assert regress("--update")[0] == 0
    assert regress("--attack", "untrained") == (0, set())


def test_a_secured_layer_left_public_fails_and_no_calibration_excuses_it(regress, monkeypatch):
    layer_weights = bench.Anatomy.layer_weights
    monkeypatch.setattr(bench.Anatomy, "layer_weights", lambda self, layers: layer_weights(self, list(layers)[1:]))
    assert regress("--attack", "untrained", "--calibrate", "elsewhere") == (1, {"secured_layers"})


def test_a_learning_rate_of_zero_fails(regress, monkeypatch):
    monkeypatch.setattr(bench.Schedule, "factor", lambda *_: 0.0)
    status, moved = regress("--calibrate", "too far off to be rounding")
    assert (status, {"kl", "final_loss"} <= moved) == (1, True)


def test_a_cell_without_a_match_on_either_side_fails(regress, tmp_path):
    config = tmp_path / "mine.yaml"
    config.write_text(config.read_text().replace("ft-closed:lr=1e-2", "untrained:init=model"))
    assert regress() == (1, {"no match in the baseline", "in the baseline, and not run"})


def test_a_failed_cell_never_becomes_the_baseline(regress, monkeypatch, tmp_path):
    before = (tmp_path / "mine.json").read_bytes()
    monkeypatch.setattr("bench.training.target.ServedTarget.replica", lambda *_: 1 / 0)
    assert regress("--update") == (1, {"failed"})
    assert (tmp_path / "mine.json").read_bytes() == before


def test_calibration_sets_a_tolerance_of_three_times_the_measured_variation(regress, tmp_path):
    content = json.loads((tmp_path / "mine.json").read_text())
    figures = content["cells"][1]["figures"]
    true, figures["perplexity"] = figures["perplexity"], 0.9 * figures["perplexity"]
    (tmp_path / "mine.json").write_text(json.dumps(content))
    assert regress("--attack", "untrained") == (1, {"perplexity"})
    assert regress("--attack", "untrained", "--calibrate", "another CPU")[0] == 0
    baseline = read_baseline(tmp_path / "mine.json")
    assert baseline.tolerance(baseline.cells[1], "perplexity") == pytest.approx(0.3, rel=0.01 / true + 1e-6)
    assert baseline.measured_on == ["another CPU"]


def test_calibrating_per_cell_leaves_the_attack_tight_against_other_defenses(regress, tmp_path):
    content = json.loads((tmp_path / "mine.json").read_text())
    content["cells"][1]["figures"]["perplexity"] *= 0.9
    (tmp_path / "mine.json").write_text(json.dumps(content))
    assert regress("--attack", "untrained", "--calibrate", "another CPU", "--per-cell")[0] == 0
    assert regress("--attack", "untrained") == (0, set())
    baseline = read_baseline(tmp_path / "mine.json")
    other = baseline.cells[1].model_copy(update={"name": "untrained against solid"})
    assert baseline.tolerance(other, "perplexity") == 0.01


def test_a_part_leaves_out_the_models_that_list_other_attacks(regress, tmp_path):
    config = yaml.safe_load((tmp_path / "mine.yaml").read_text())
    config["models"] = [
        {key: config.pop(key) for key in ("defenses", "attacks")},
        {"defenses": ["darknetz"], "attacks": ["sem"]},
    ]
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(config))
    assert regress("--attack", "untrained") == (0, set())
    with pytest.raises(bench.InputError, match="no cell"):
        bench.regress("darknetz", "untrained", config=tmp_path / "mine.yaml", baseline=tmp_path / "mine.json")


def test_per_cell_needs_calibrate(command):
    status, _, err = command("regress", "--per-cell")
    assert (status, "Give --calibrate" in err) == (2, True)


def test_the_committed_baseline_covers_the_nightly_matrix_and_rests_on_measured_variation():
    baseline, nightly = read_baseline(leaderboards_folder() / "nightly.json"), read_config("nightly")
    cells = [(a, d, entry["model"]) for entry in nightly["models"] for a in entry["attacks"] for d in entry["defenses"]]
    assert {cell.name for cell in baseline.cells} == {"{} against {} on {}, seed 42".format(*cell) for cell in cells}
    assert {defense for _, defense, _ in cells} == set(built_in("defenses")) - {"layers"}
    tuned = [cell for cell in baseline.cells if "tuning_recovered" in cell.figures]
    assert {cell.attack for cell in tuned if cell.figures["tuning_recovered"] < 0.85} == {"base-distill"}
    assert baseline.measured_on
    assert max(baseline.tolerance(cell, name) for cell in baseline.cells for name in cell.figures) <= 0.15
