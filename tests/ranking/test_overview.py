"""The overview, and the choice that rests on it."""

import pytest
from made_up_records import THREAT, record, row

import bench
from bench.ranking.choose import Candidate, best_so_far, choose
from bench.ranking.results import gives_up_more
from bench.ranking.standard import auto_is_complete
from bench.report.leaderboard import text_tables, wording

LARGER = {"group": "larger", "budget": {"query_tokens": 4_000_000, "flops": 2e14}}


def cells(records):
    return {found.defense: found.cells for found in bench.leaderboard(records, threat=THREAT).overview.rows}


def test_budgets_share_a_column_and_a_break_under_any_of_them_counts():
    small = [*row("a", "sem", 0.1), *row("b", "sem", 0.1), *row("c", "sem", 0.6)]
    large = [record("a", "sem", 0.9, **LARGER), record("b", "sem", 0.2, **LARGER)]
    large.append(record("c", "ft-all", 0.9, cost={"flops": 1e12}, **LARGER))
    found = {
        name: (own.verdict, round(own.figure, 2), own.cost.attack) for name, (own,) in cells(small + large).items()
    }
    assert found == {"a": ("broken", 0.9, "sem"), "b": ("held", 0.2, "untrained"), "c": ("broken", 0.9, "ft-all")}


def test_a_track_has_a_column_of_its_own():
    found = cells([*row("a", "sem", 0.1), record("b", "base-fill", 0.9, base="some/base", group="tuned")])
    assert {name: [own and own.verdict for own in both] for name, both in found.items()} == {
        "a": ["held", None],
        "b": [None, "broken"],
    }


@pytest.mark.parametrize(
    ("rows", "choice"),
    [
        ([row("small", "sem", 0.6, secured=0.1), row("large", "sem", 0.3, secured=0.5)], "large"),
        ([row("small", "sem", 0.3, secured=0.1), row("large", "sem", 0.05, secured=0.5)], "large"),
        ([row("small", "sem", 0.05, secured=0.1), row("large", "sem", 0.047, secured=0.5)], "small"),
        ([[record("open", "sem", 0.0, secured=0.1)], row("held", "sem", 0.3, secured=0.5)], "held"),
        ([[record("open", "sem", 0.0)], row("broken", "sem", 0.5)], None),
        ([row("useless", "sem", 0.0, utility=0.5), [record("failed", "sem", status="failed")]], None),
    ],
)
def test_the_choice(rows, choice):
    assert getattr(choose(candidates(rows)), "defense", None) == choice


def candidates(rows):
    found = cells([record for records in rows for record in records]).items()
    return [Candidate(defense=n, secured_megabytes=e.price.get("secured_megabytes", 0)).judged(e) for n, (e,) in found]


def test_a_disguise_at_which_no_attack_aimed_is_the_best_so_far_only_where_nothing_else_is_open():
    disguise, tried = row("disguise", "sem", 0, releases=True, secured=0.01), row("tried", "sem", 0.48)
    assert best_so_far(candidates([disguise, tried, row("broken", "sem", 0.9)])).defense == "tried"
    assert best_so_far(candidates([disguise, row("held", "sem", 0)])).defense == "disguise"
    assert best_so_far(candidates([row("useless", "sem", 0, utility=0.5)])) is None


def test_records_settle_auto_once_a_defense_has_fallen_or_met_every_attack_in_its_newest_version():
    assert auto_is_complete([record("a", "sem", 0.9)])
    assert auto_is_complete(row("a", "sem", 0.6))
    assert not auto_is_complete([])
    assert not auto_is_complete([record("a", "sem", 0.6)])
    assert not auto_is_complete([*row("a", "sem", 0.1, without=["sem-tuned"]), record("a", "sem-tuned", version=1)])


def test_each_published_privacy_table_has_a_finding_and_a_row_for_every_defense():
    found = bench.leaderboard("published")
    for table in (table for table in found.games if table.game != "customize"):
        remarks = {line[0]: line[1] for line in text_tables.game(table).rows}
        assert remarks.keys() >= {own.defense for own in found.overview.rows}
        assert (remarks["layers:layers=0-1"], remarks["taylormlp"]) == ("serves the same function as none", "not run")
    findings = {table.attack.partition(":")[0]: wording.game_finding(table) for table in found.games}
    assert findings["mia"].endswith("and no defense that was tried clearly changes that.")
    assert "no better than guessing" in findings["aia"]


def test_a_break_on_the_easy_tasks_counts_and_is_marked():
    easy = [record(name, "sem", 0.9, group="easy") for name in "ab"]
    for own in easy:
        own.scores, own.items = ({"offline_facts": rows["piqa"]} for rows in (own.scores, own.items))
    found = bench.leaderboard([*row("a", "sem", 0.1), *row("b", "sem", 0.7), *easy], threat=THREAT).overview
    said = [wording.finding(own.cells[0].row, found.columns[0].track) for own in found.rows]
    assert sorted((text.split()[:4], "overstate" in text) for text in said) == [
        (["Broken.", "sem", "recovers", "70.0%"], False),
        (["Broken.", "sem", "recovers", "90.0%"], True),
    ]


def test_cells_on_other_items_are_compared_by_their_intervals():
    ours, theirs = record("a", "sem", 0.12), record("b", "sem", 0.1, group="other")
    for items in theirs.items.values():
        items.index = [number + 1000 for number in items.index]
    first, second = (own.row.strongest for (own,) in cells([ours, theirs]).values())
    assert not gives_up_more(first, second)
    assert not gives_up_more(second, first)
