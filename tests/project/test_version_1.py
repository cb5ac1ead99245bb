"""What the first release stored. That release wrote every file in fixtures/v1."""

import json
import shutil

import pytest
from places import V1
from stored import beyond_fresh_weights, holds

import bench
from bench.records.seal import sealed
from bench.runner.settings import read_config, resolve_settings


@pytest.fixture
def beside_its_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))


def test_a_record_and_a_config_open_whole(tmp_path):
    stored = json.loads((V1 / "record-sealed.json").read_text())
    (tmp_path / "records").mkdir()
    (tmp_path / "records" / f"{stored['id']}.json").write_bytes((V1 / "record-sealed.json").read_bytes())

    (record,) = bench.Store(tmp_path).records()
    assert holds({**record.model_dump(mode="json"), "seal": stored["seal"]}, stored)
    config = read_config(V1 / "config.yaml")
    given = {key: value for key, value in config.items() if key not in ("defenses", "attacks", "models")}
    assert holds(resolve_settings(config, config["profile"]).model_dump(), given)


def test_an_entry_verifies_and_is_ranked_as_it_claims():
    (checked,) = bench.verify(V1 / "entry.json")
    assert (checked.problems, len(checked.records)) == ([], 14)
    (board,) = bench.leaderboard(V1 / "entry.json").boards
    (row,), (claim,) = board.rows, checked.header.claims
    assert (row.rank, row.strongest.attack, row.strongest.recovered) == (1, claim.attack, claim.recovered)


@pytest.mark.usefixtures("beside_its_files")
def test_a_new_record_joins_an_entry_and_a_rerun_accepts_it():
    (checked,) = bench.verify("entry.json")
    old = next(record for record in checked.records if record.attack.name == "untrained")
    (new,) = bench.run("none", "untrained", profile="nightly", **old.provenance.settings)
    (board,) = bench.leaderboard(["entry.json", "results"]).boards
    assert (board.group, {row.defense for row in board.rows}) == (new.group, {"none", "darknetz"})
    assert bench.verify("entry.json", rerun=[old.id])[0].problems == []


@pytest.mark.usefixtures("beside_its_files")
def test_a_baseline_still_holds_for_its_config():
    found = bench.regress(config="matrix.yaml", baseline="baseline.json")
    assert (len(found.records), beyond_fresh_weights(found.moves)) == (4, [])


def test_the_published_records_keep_their_tables():
    stored = [record for checked in bench.verify("published") for record in checked.records]
    old = {record.id: record.group for record in stored if record.schema_version == 1}
    tables = {(old[record.id], record.group) for record in bench.leaderboard("published").records if record.id in old}
    assert len(tables) == len(dict(tables)) == len({new for _, new in tables}) == 7


def test_an_entry_verifies_though_a_built_in_defense_has_taken_its_plugins_name(tmp_path):
    content = json.loads((V1 / "entry.json").read_text().replace("darknetz", "magnitude"))
    for record in (records := content.pop("records")):
        record["defense"]["params"] = {"its_own": 1}
    (tmp_path / "entry.json").write_text(json.dumps({**sealed(content), "records": list(map(sealed, records))}))
    assert bench.verify(tmp_path / "entry.json")[0].problems == []
