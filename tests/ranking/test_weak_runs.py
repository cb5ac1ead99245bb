"""A run that spent the whole threat clears no defense if there is a sign that it was a weak one."""

import pytest
from made_up_records import record, row, run_of

import bench
from bench.ranking.threat import Threat

HOUR = Threat().flops
SPOILED = ["diverged", "step_starved", "undone"]


def judged(*records, **fields):
    """The row of a defense that has these records, beside a first rung at which nothing is recovered."""
    first = row("x", "sem", 0, without=["heal"], cost={"flops": 1e12}, **fields)
    first.append(record("x", "heal", cost={"flops": 1e12, "query_tokens": 1000, "steps": 30}, **fields))
    return next(own for own in bench.leaderboard([*first, *records]).boards[0].rows if own.defense == "x")


def top(share, attack="heal", **fields):
    return record("x", attack, share, **run_of(HOUR), **fields)


@pytest.mark.parametrize(
    ("cheaper", "flags", "settling"),
    [
        (record("x", "heal", 0.35, **run_of(HOUR / 4)), None, "heal:rate=0.25"),
        (record("fully-secured", "heal", 0.35, **run_of(HOUR)), None, "heal:rate=0.25"),
        (record("x", "table", 0.35, **run_of(1e12, steps=0, cap=1e13)), "table+heal", "table+heal"),
        (record("x", "sem", 0.35, **run_of(1e14)), "sem", "sem"),
        (record("x", "mine", 0.35, **run_of(1e14)), "mine", "mine"),
        (record("fully-secured", "ft-tuned", 0.35, **run_of(1e14)), "ft-tuned", "ft-tuned"),
    ],
)
def test_a_run_at_the_threat_that_is_behind_a_cheaper_one_clears_nothing(cheaper, flags, settling):
    (doubt,) = judged(cheaper, top(0.05)).doubts
    assert "recovers more than" in doubt.missing
    assert doubt.command == (flags and f"bench run --defense x --attack {flags} --budget 1h")
    assert judged(cheaper, top(0.05), top(0.35, settling)).verdict == "held"
    assert judged(cheaper, top(0.05), top(0.35, settling, warnings=["diverged"])).verdict == "open"


def test_an_attack_that_leads_and_cant_spend_the_threat_is_followed_by_one_that_can():
    (doubt,) = judged(record("x", "sem", 0.35, **run_of(1e14, cap=HOUR)), top(0.05)).doubts
    assert "--attack sem+heal --budget 1h" in doubt.command


@pytest.mark.parametrize("warning", SPOILED)
@pytest.mark.parametrize("attack", ["heal", "mine"])
def test_a_spoiled_run_at_the_threat_doesnt_answer_a_break_beyond_it(attack, warning):
    others = [record("x", attack, 0.9, **run_of(2 * HOUR)), *[top(0.1)] * (attack != "heal")]
    assert judged(*others, top(0.1, attack)).verdict == "held"
    assert judged(*others, top(0.1, attack, warnings=[warning])).verdict == "open"


def test_nor_does_one_with_low_rank_updates_or_of_an_older_version():
    beyond = record("x", "heal", 0.9, **run_of(2 * HOUR))
    assert judged(beyond, top(0.1, warnings=["low_rank"])).verdict == "open"
    newer = record("x", "mine", 0.9, **run_of(2 * HOUR), version=2)
    assert judged(top(0.1), newer, top(0.1, "mine")).verdict == "open"


@pytest.mark.parametrize("warning", SPOILED)
def test_a_spoiled_run_is_not_how_far_a_defense_was_tested(warning):
    found = judged(record("x", "heal", 0.1, **run_of(1e14)), top(0.1, warnings=[warning]))
    assert (found.verdict, found.cost.flops, found.spent.flops) == ("open", 1e14, 1e14)


def test_a_run_that_never_trained_doesnt_make_up_for_one_that_diverged():
    idle = record("x", "heal", **run_of(1e10, tokens=0, steps=0, cap=1e12))
    assert judged(idle, top(0.1, warnings=["diverged"])).verdict == "open"


def test_a_ladder_that_was_climbed_before_the_defense_was_edited_clears_nothing():
    """An edit keeps the cells' ids, so a rerun replaces the first rung and leaves the higher ones."""
    earlier = top(0.1, deployment="as it was")
    earlier.provenance.created = "2025-01-01T00:00:00+00:00"
    earlier.defense.secured_layers = record("x", "sem", deployment="as it is").defense.secured_layers
    found = judged(earlier, deployment="as it is")
    assert (found.verdict, found.spent.flops) == ("open", 1e12)
    assert found.doubts[0].command == "bench run --defense x --attack auto --budget 1h"
    assert judged(top(0.1, deployment="as it is"), deployment="as it is").verdict == "held"
