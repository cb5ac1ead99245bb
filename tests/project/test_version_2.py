"""What the second release stored, on the victim and data of fixtures/v1. It wrote or read each file in fixtures/v2."""

import json
import shutil

import pytest
import torch
from places import V1
from stored import V2, beyond_fresh_weights, holds

import bench
from bench.runner.settings import read_config, resolve_settings

RECORDS = {
    "private": lambda record: record.base is None and record.items,
    "base-scores": lambda record: record.tuning.basis == "scores",
    "base-kl": lambda record: record.tuning.basis == "eval-data" and record.tuning.replica_kl,
    "milestones": lambda record: record.milestones and record.curve,
    "privacy": lambda record: record.evidence,
}


@pytest.mark.parametrize("kind", RECORDS)
def test_a_record_opens_whole_and_verifies(kind, tmp_path):
    file = V2 / "records" / f"{kind}.json"
    stored = json.loads(file.read_text())
    (tmp_path / "records").mkdir()
    shutil.copy(file, tmp_path / "records" / f"{stored['id']}.json")
    (record,) = bench.Store(tmp_path).records()
    assert stored["schema"] == 2
    assert RECORDS[kind](record)
    assert holds({**record.model_dump(mode="json", by_alias=True), "seal": stored["seal"]}, stored)
    assert [checked.problems for checked in bench.verify(file)] == [[]]
    assert [shown.id for shown in bench.leaderboard(tmp_path).records] == [stored["id"]]


def test_an_entry_opens_whole_and_verifies():
    stored = json.loads((V2 / "entry.json").read_text())
    (checked,) = bench.verify(V2 / "entry.json")
    assert (checked.problems, stored["format"]) == ([], 2)
    records = [record.model_dump(mode="json", by_alias=True) for record in checked.records]
    for part in (stored, *stored["records"]):
        del part["seal"]
    assert holds({**checked.header.model_dump(mode="json"), "records": records}, stored)


def test_a_baseline_still_holds_for_its_config(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    for name in ("matrix.yaml", "baseline.json"):
        shutil.copy(V2 / name, name)
    found = bench.regress(config="matrix.yaml", baseline="baseline.json")
    assert (len(found.records), beyond_fresh_weights(found.moves)) == (4, [])


@pytest.mark.parametrize("defense", ["sap-dp", "shadownet"])
def test_an_export_serves_the_logits_that_it_did(defense):
    then = json.loads((V2 / f"export-{defense}-served.json").read_text())
    served = bench.load_export(V2 / f"export-{defense}", device="cpu")
    logits = served.serve(served.net(torch.tensor([then["ids"]])).logits[0], range(len(then["ids"])))
    torch.testing.assert_close(logits, torch.tensor(then["logits"]), atol=1e-3, rtol=0)


def test_a_config_opens_whole(caplog):
    config = read_config(V2 / "config.yaml")
    assert "label_accuracy is ignored" in caplog.text
    assert config["defenses"] == ["shadownet", "loro:rank=24,reach=1", {"teeslice": {"rank": 16}}]
    assert config["attacks"] == ["mask-strip", "base-distill:epochs=1"]
    assert config["models"] == [{"model": "EleutherAI/pythia-70m", "limit": 50}]
    given = {key: value for key, value in config.items() if key not in ("defenses", "attacks", "models")}
    assert len(given) == 26
    assert holds(resolve_settings(config, config["profile"]).model_dump(), given)
