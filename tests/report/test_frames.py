"""Records and leaderboards as pandas DataFrames."""

import subprocess
import sys

import pandas as pd
import pytest
from made_up_records import CHANCE, ITEMS, TASKS, record, row

import bench


def played(**metrics):
    found = record("solid", "mia", status="failed")
    found.status, found.reason, found.attack.game = "ok", None, "membership"
    found.metrics, found.intervals = metrics, {"auc": (0.5, 0.7)}
    return found


def test_a_record_is_one_row_of_its_figures():
    made = record("solid", "sem", 0.4, seed=7, secured=0.25)
    (found,) = made.to_frame().to_dict("records")
    assert (found["id"], found["defense"], found["attack"], found["seed"]) == (made.id, "solid", "sem", 7)
    assert (found["recovered"], found["adr"]) == pytest.approx((0.4, 0.55))
    assert found["recovered_low"] < 0.4 < found["recovered_high"]
    assert (found["secured_fraction"], found["spent_query_tokens"], found["price_utility"]) == (0.25, 400_000, 1)


def test_a_record_has_a_row_for_each_task():
    frame = record("solid", "sem", 0.4).to_frame("task")
    assert dict(zip(frame.task, frame.domain, strict=True)) == TASKS
    assert frame[["n", "chance", "victim", "replica"]].to_numpy().tolist() == [[ITEMS, CHANCE, 1, 0.55]] * 2


def test_a_games_metric_never_replaces_a_column_of_the_cell():
    (found,) = played(auc=0.6, seed=0.5).to_frame().to_dict("records")
    assert (found["seed"], found["metric_seed"], found["auc"], found["auc_high"]) == (42, 0.5, 0.6, 0.7)


def test_a_store_has_a_row_for_each_record_and_a_failure_has_no_figure(tmp_path):
    store = bench.Store(tmp_path)
    empty = store.to_frame()
    for made in (record("solid", "sem", 0.2), record("solid", "sem", 0.6, seed=1), record("a", "sem", status="failed")):
        store.put(made)
    frame = store.to_frame()
    means = frame.groupby("defense").recovered.mean()
    assert means["solid"] == pytest.approx(0.4)
    assert pd.isna(means["a"])
    assert len(store.to_frame("task")) == 2 * len(TASKS)
    assert empty.empty
    assert empty.dtypes.equals(frame.dtypes[empty.columns])


def test_a_leaderboard_has_a_row_for_each_defense_attack_or_figure():
    records = [*row("weak", "sem", 0.8), *row("strong", "ft-all", 0.2), record("new", "sem", status="failed")]
    found = bench.leaderboard([*records, played(auc=0.6)])
    frame = found.to_frame()
    assert frame.defense.tolist() == ["strong", "new", "weak"]
    assert frame["rank"].tolist() == [1, pd.NA, 2]
    assert frame.strongest_attack.tolist() == ["ft-all", pd.NA, "sem"]
    assert frame.recovered[::2].tolist() == pytest.approx([0.2, 0.8])
    attacks = found.to_frame("attack").set_index(["defense", "attack"])
    assert len(attacks) == len(records)
    assert (attacks.recovered["weak", "ft-all"], attacks.status["new", "sem"]) == (0, "failed")
    games = found.to_frame("game")
    assert games[["attack", "figure", "value", "low"]].to_numpy().tolist() == [["mia", "auc", 0.6, 0.5]]
    assert found.boards[0].to_frame().equals(frame)
    assert found.games[0].to_frame().equals(games)


def test_an_unknown_kind_of_row_is_refused():
    made = record("solid", "sem")
    found = bench.leaderboard(made)
    for each, per in ((made, "defense"), (found, "task"), (found.boards[0], "game")):
        with pytest.raises(bench.InputError, match="kind of row"):
            each.to_frame(per)


def test_pandas_is_not_loaded_until_a_frame_is_asked_for():
    code = "import sys, bench.ranking.board, bench.records.store; sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
