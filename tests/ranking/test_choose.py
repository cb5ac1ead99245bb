"""Choosing a defense from a board."""

from made_up_records import record, row

import bench
from bench.ranking.choose import best_defense, breakers


def board(*records):
    return bench.leaderboard(records).boards[0]


def test_the_best_defense_is_no_reference_and_names_its_ties():
    found = board(*row("fully-secured", "sem", 0), *row("a", "sem", 0.2), *row("b", "sem", 0.2), *row("c", "sem", 0.9))
    best = best_defense(found)
    assert (best.row.defense, best.strongest.attack, best.all_broken) == ("a", "sem", False)
    assert [tie.defense for tie in best.ties] == ["b"]
    assert best_defense(board(*row("fully-secured", "sem", 0))) is None


def test_an_unranked_defense_can_be_broken_but_not_the_best():
    found = board(*row("none", "sem", 1), *row("a", "sem", 0.9), record("new", "ft-all", 0.6), record("b", "sem", 0.1))
    best = best_defense(found)
    assert (best.row.defense, best.all_broken) == ("a", True)
    assert {attack: list(broken) for attack, broken in breakers(found).items()} == {"sem": ["a"], "ft-all": ["new"]}
