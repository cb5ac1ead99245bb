"""`bench difficulty`, against `solid`, transformers' own hidden states, and NumPy."""

import json

import numpy as np
import pytest
import torch

import bench
from bench import testing as tiny
from bench.cli.main import main
from bench.common.hashing import derive_seed
from bench.models.forward import examine
from bench.studies.difficulty.amplification import amplification

SETTINGS = {"profile": "offline", "tasks": "nightly_continuation", "limit": 12, "query_length": 32}
RUN = {**SETTINGS, "fidelity_tokens": 64, "query_tokens": 1000}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("difficulty")
    return {"model": tiny.save(folder / "model", layers=4), "out": folder / "out"}


@pytest.fixture(scope="module")
def records(home):
    defenses = [
        "solid:samples=3,epsilon=1",
        "layers",
        "layers:layers=2",
        "layers:parts=v",
        "darknetz",
        "fully-secured",
        "sap-dp",
    ]
    found = bench.run(defenses, "untrained", **home, **RUN)
    bench.run("darknetz", "untrained:init=model", **home, **RUN)
    bench.run("layers:layers=1", "untrained", **home, **{**RUN, "limit": 11})
    bench.run("layers:layers=1", "untrained", model=tiny.save(home["out"] / "other", seed=1), out=home["out"], **RUN)
    return found


@pytest.fixture(scope="module")
def found(home, records):
    return bench.difficulty(samples=3, stride=1, **home, **SETTINGS)


def test_the_figures_and_the_choices_are_solids(tmp_path, monkeypatch):
    # A wide initialiser puts DD(all) above every prefix's DD, so that the choice depends on epsilon.
    home = {"model": tiny.save(tmp_path / "model", layers=4, seed=1, initializer_range=1.0), "out": tmp_path / "out"}
    monkeypatch.setattr("bench.defenses.partition.solid.PAPERS_SAMPLES", 6)
    study = {"init": "model", "stride": 1, **home, **SETTINGS}
    first = bench.difficulty(samples=6, epsilons=[1], **study)
    assert [row.layers for row in first.prefixes] == [[0], [0, 1], [0, 1, 2], [0, 1, 2, 3]]
    assert [row.layers for row in first.placements] == [[0], [1], [2], [3]]
    epsilons = [0, 1 - (first.prefixes[0].dd + 1e-4) / first.dd_all, 1]
    # With no `samples`, the count is that of the profile's solid.
    again = bench.difficulty(epsilons=epsilons, defaults={"solid": {"samples": 3}}, **study)
    chosen = again.chosen
    assert (again.study.samples, chosen[1].clear) == (3, False)
    assert [(len(choice.layers) > 1, choice.passed) for choice in chosen] == [
        (True, False),
        (True, True),
        (False, True),
    ]
    cached = set(home["out"].glob("cache/measurements/*"))
    records = bench.run([f"solid:samples=3,init=model,epsilon={e}" for e in epsilons], "untrained", **home, **RUN)
    assert set(home["out"].glob("cache/measurements/*")) == cached
    assert [record.defense.secured_layers for record in records] == [choice.layers for choice in chosen]
    for record, choice in zip(records, chosen, strict=True):
        last = record.defense.notes["search"][-1]
        assert (last["dd"], last["samples"]) == (choice.dd, choice.samples)
        assert (1 - choice.epsilon) * record.defense.notes["dd_all"] == choice.threshold


def test_only_records_of_one_model_group_and_attack_are_correlated(found, records):
    full, *few = sorted(found.correlations, key=lambda each: -each.n)
    assert [(each.n, each.pearson, each.reason[:7]) for each in few] == [(1, None, "too few")] * 2
    assert list(found.left_out) == ["sap-dp"]
    by_id = {record.id: record for record in records if record.defense.name != "sap-dp"}
    assert sorted(id for point in full.points for id in point.records) == sorted(by_id)
    points = {label: point for point in full.points for label in point.defenses}
    assert points["layers"] is points[records[0].defense.label]
    assert (points["darknetz"].dd, points["fully-secured"].dd) == (found.placements[3].dd, found.dd_all)
    assert points['layers:parts=["v"]'].dd != points["layers"].dd
    x, y = np.array([(point.dd, by_id[point.records[0]].metrics["adr"]) for point in full.points]).T
    ranks = [(v[:, None] > v).sum(1) + (v[:, None] == v).sum(1) / 2 for v in (x, y)]
    assert full.pearson == pytest.approx(np.corrcoef(x, y)[0, 1])
    assert full.spearman == pytest.approx(np.corrcoef(*ranks)[0, 1])


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_amplification_matches_two_plain_forward_passes(family):
    net, ids = tiny.network(family, layers=4), torch.arange(20, 40)[None]
    network = examine(net)
    (found,) = amplification(network, bench.Batch([bench.Query(tuple(range(20, 40)))]), [1], 0.01, 7, lambda *_: None)
    clean = net(ids, output_hidden_states=True).hidden_states
    for name in network.anatomy.layer_weights([1]):
        generator = torch.Generator().manual_seed(derive_seed(7, "error", name))
        net.get_parameter(name).add_(torch.randn(network.anatomy.shapes[name], generator=generator), alpha=0.01)
    noisy = net(ids, output_hidden_states=True).hidden_states
    assert len(found.change) == 3
    for step in (0, 1):  # The last hidden state that transformers gives has passed the final norm.
        change = (noisy[step + 2] - clean[step + 2]).norm().item()
        assert found.change[step] == pytest.approx(change, rel=1e-3)
        assert found.relative[step] == pytest.approx(change / clean[step + 2].norm().item(), rel=1e-3)


def test_the_command_prints_and_plots_from_the_cache(home, found, capsys):
    def run(*flags):
        settings = ",".join(f"{key}={value}" for key, value in SETTINGS.items())
        with pytest.raises(SystemExit) as exit:
            main(["difficulty", "--model", str(home["model"]), "--out", str(home["out"]), "--set", settings, *flags])
        return exit.value.code, capsys.readouterr()

    cached = set(home["out"].glob("cache/*/*"))
    status, printed = run("--samples", "3")
    assert status == 0
    assert f"{found.placements[2].dd:.3f}" in printed.out
    assert "too few" in printed.out
    assert set(home["out"].glob("cache/*/*")) == cached
    assert [file.read_bytes()[:4] for file in home["out"].glob("difficulty/*")] == [b"\x89PNG"] * 3
    _, printed = run("--samples", "3", "--width", "2", "--stride", "2", "--json")
    assert [row["layers"] for row in json.loads(printed.out)["placements"]] == [[0, 1], [2, 3]]
    for flags, message in [(("--width", "5"), "Lower --width"), (("--epsilon", "2"), "can't be 2.0")]:
        status, printed = run(*flags)
        assert status == 2
        assert message in printed.err
