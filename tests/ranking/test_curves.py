"""Curves, the cost of half, protection and the floor, on records with known figures."""

import json

import pytest
from made_up_records import THREAT, record, row, run_of

import bench

FLOOR = "fully-secured"


def rows(records, **options):
    return {found.defense: found for found in bench.leaderboard(records, **options).boards[0].rows}


def ladder(defense, *shares, **fields):
    """Runs of heal at 1e12 FLOPs, 4e12, 1.6e13 and so on."""
    return [record(defense, "heal", share, **run_of(1e12 * 4**rung), **fields) for rung, share in enumerate(shares)]


def test_a_curve_has_each_finished_run_that_beat_the_cheaper_ones_as_a_mean_over_seeds():
    records = [
        *ladder("x", 0.1, 0.05, 0.2, 0.7, half_at=1e9),
        *ladder("x", 0.1, 0.05, 0.4, 0.5, seed=1),
        record("x", "sem", status="failed", **run_of(1e11)),
        record("x", "sem", 0.3, **run_of(1e15)),
    ]
    found = rows(records)["x"]
    assert [(point.flops, round(point.figure, 2), point.attack, len(point.ids)) for point in found.curve] == [
        (1e12, 0.1, "heal", 2),
        (1.6e13, 0.3, "heal", 2),
        (6.4e13, 0.6, "heal", 2),
    ]
    assert (found.cost.flops, found.cost.breaks, found.spent.flops) == (6.4e13, True, 1e15)


def test_a_break_on_other_items_is_the_only_point_from_there_and_gives_every_table_one_cost():
    boards = bench.leaderboard([*ladder("x", 0.1), *ladder("x", 0.3, 0.6, 0.9, items="other")]).boards
    assert {(board.rows[0].verdict, board.rows[0].cost.flops) for board in boards} == {("broken", 4e12)}
    assert sorted([(round(p.figure, 1), p.same_items) for p in board.rows[0].curve] for board in boards) == [
        [(0.1, True), (0.6, False)],
        [(0.3, True), (0.6, True), (0.9, True)],
    ]


@pytest.mark.parametrize(
    ("own", "floor", "changes_output", "protection"),
    [
        ([0.1, 0.6], [0, 0, 0.1, 0.6], False, (1 / 16, None)),
        ([0.1, 0.6], [0, 0, 0.1], False, (1 / 4, "at_most")),
        ([0.1, 0.6], [0], False, (1, "at_most")),
        ([0.1, 0.2, 0.6], [0, 0.6], False, (1, None)),
        ([0.1, 0.2, 0.6], [0, 0.6], True, (1, "at_least")),
        ([0.1, 0.6], [0], True, (None, None)),
        ([0.1, 0.2], [0, 0.1], False, (None, None)),
        ([0.6], [], False, (None, None)),
    ],
)
def test_protection_is_the_cost_of_half_over_the_floors(own, floor, changes_output, protection):
    records = [*ladder("x", *own, changes_output=changes_output), *ladder(FLOOR, *floor)]
    found = rows(records, defenses="x")["x"]
    assert (found.protection, found.protection_bound) == protection


def test_the_floors_break_counts_for_every_row_that_shows_as_much_and_earns_it_no_rank():
    records = [*ladder(FLOOR, 0.1, 0.6), *ladder("plain", 0.0), *row("noisy", "sem", 0, changes_output=True)]
    plain, noisy = (rows(records, threat=("0.05s", "1M"))[name] for name in ("plain", "noisy"))
    assert (plain.verdict, plain.record_of, plain.rank, plain.spent.flops) == ("broken", FLOOR, None, 1e12)
    assert [point.defense for point in plain.curve] == [FLOOR, FLOOR]
    assert (noisy.verdict, {point.defense for point in noisy.curve}) == ("open", {"noisy"})
    assert "heal recovers half with every weight secured" in noisy.doubts[-1].missing


def test_a_floor_that_holds_clears_no_other_row():
    found = rows([*row(FLOOR, "heal", 0.1), *row("x", "sem", 0, without=["heal"])], threat=THREAT)
    assert (found[FLOOR].verdict, found["x"].verdict) == ("held", "open")


def test_curves_budgets_and_records_are_in_the_frames_and_the_json():
    records = [*ladder("x", 0.1, 0.6), *ladder(FLOOR, 0, 0.2, 0.3)]
    found = bench.leaderboard(records, defenses="x")
    assert found.to_frame("curve")[["flops", "record_of"]].values.tolist() == [[1e12, "x"], [4e12, "x"]]
    assert found.to_frame("attack")[["flops", "spent_query_tokens"]].values.tolist() == [[1e12, 1e6], [4e12, 1e6]]
    assert found.boards[0].to_frame("cell").budget_flops.tolist() == [1e12, 4e12]
    for per in ("defense", "victim"):
        assert found.to_frame(per)[["protection", "protection_bound"]].values.tolist() == [[0.25, "at_most"]]
    (board,) = json.loads(bench.render_leaderboard(found, "json"))["boards"]
    assert [point["figure"] for point in board["rows"][0]["curve"]] == pytest.approx([0.1, 0.6])
    assert [point["figure"] for point in board["floor_curve"]] == pytest.approx([0, 0.2, 0.3])
