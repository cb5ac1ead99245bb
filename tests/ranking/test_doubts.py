"""A ladder to the threat can end in `held`, and running a doubt's command settles that doubt."""

import shlex

import pytest
from made_up_records import record, row, run_of
from typer.main import get_command

import bench
from bench.cli.main import app
from bench.ranking import schemes
from bench.ranking.threat import Threat
from bench.records.built_in import built_in
from bench.records.suites import SUITE, SUITES
from bench.records.tracks import TRACKS
from bench.runner.budgets import parse_budgets

HOUR = Threat().flops


def judged(records, threat=()):
    return next(own for own in bench.leaderboard(records, threat=threat).boards[0].rows if own.defense == "x")


def first_rung(**fields):
    """Every standard attack at a profile's budget, of which only those that train use it up."""
    attacks = TRACKS["base" if "base" in fields else "private"].attacks
    closed_form = {"cost": {"flops": 1e12, "query_tokens": 70_000}}
    trains = ("sem", "ft-", "base-init", "base-distill", "heal")
    return [record("x", name, **({} if name.startswith(trains) else closed_form), **fields) for name in attacks]


def outcome(command, **fields):
    """The records of a command's largest budget, as the real parser reads it, if every attack uses it up."""
    _, name, *words = shlex.split(command)
    given = get_command(app).commands[name].make_context(name, words).params
    tokens = int(words[words.index("--query-tokens") + 1]) if "--query-tokens" in words else None
    (budget,) = parse_budgets(given["budget"], tokens)
    spent = run_of(budget.flops, budget.query_tokens or 1e7, token_cap=budget.query_tokens)
    return [record("x", {"auto": "heal"}.get(attack, attack), 0.1, **spent, **fields) for attack in given["attack"]]


@pytest.mark.parametrize("fields", [{}, {"base": "some/base"}])
@pytest.mark.parametrize("threat", [(), "30s", ("10min", "10M")])
def test_the_ladder_that_a_doubt_names_ends_in_held(threat, fields):
    records = first_rung(**fields)
    (doubt,) = judged(records, threat).doubts
    assert doubt.missing == "given less than the threat: heal"
    assert judged([*records, *outcome(doubt.command, **fields)], threat).verdict == "held"


STARVED = {"status": "failed", "reason": "Raise --query-tokens to 500000.", "seed": 1}


@pytest.mark.parametrize(
    ("fault", "missing"),
    [
        (record("x", "sem", warnings=["diverged"], seed=1), "diverged: sem"),
        (record("x", "sem", warnings=["step_starved"], seed=1), "too little budget for a step: sem"),
        (record("x", "sem", **STARVED, cost={}), "failed: sem"),
        (record("x", "mine", 0.9, **run_of(2 * HOUR)), "not run here at the threat: mine"),
        (record("x", "sem", 0.49, **run_of(1e15), items="other"), "not run here at the threat: sem"),
    ],
)
def test_a_doubts_command_settles_it(fault, missing):
    records = [*first_rung(), record("x", "heal", 0.1, **run_of(HOUR)), fault]
    (doubt,) = judged(records).doubts
    assert missing in doubt.missing
    assert judged([*records, *outcome(doubt.command)]).verdict == "held"


def test_a_command_drops_the_caps_of_the_record_that_it_was_made_from():
    records = first_rung()
    for own in records:
        own.provenance.command += " --flops 2e13 --set query_tokens=null --set flops_per_parameter=null --limit 9"
    assert judged(records).doubts[0].command == "bench run --defense x --limit 9 --attack auto --budget 1h"


def test_a_row_holds_only_if_an_attack_spent_the_threat():
    records = [own for own in first_rung() if own.attack.name != "heal"]
    assert judged([*records, record("x", "heal", status="not_applicable", needs=["part"])]).verdict == "open"


def test_runs_that_met_other_layers_dont_complete_a_ladder():
    top = record("x", "heal", 0.1, **run_of(HOUR))
    top.defense.secured_layers = [0, 1, 2]
    assert "not run: untrained" in judged([*first_rung(), top]).doubts[0].missing


def test_a_run_with_low_rank_updates_can_break_a_defense_and_never_clear_it():
    def top(share, **fields):
        return record("x", "heal", share, **run_of(HOUR), **fields)

    assert judged([top(0.6, warnings=["low_rank"])]).verdict == "broken"
    records = [*first_rung(), top(0.2, warnings=["low_rank"], code="low rank")]
    (doubt,) = judged(records).doubts
    assert "--shards: heal" in doubt.missing
    assert doubt.command == "bench run --defense x --attack heal --set full_training=true"
    assert judged([*records, top(0.1)]).verdict == "held"
    weakened = record("x", "ft-all", 0.2, warnings=["low_rank"], code="low rank")
    others = [own for own in first_rung() if own.attack.name != "ft-all"]
    assert judged([*others, top(0.2), weakened]).verdict == "open"
    assert judged([*first_rung(), top(0.2), weakened]).verdict == "held"


def test_only_a_chain_of_built_in_steps_can_be_a_tested_attack():
    breaks = [record("loro", name, 1) for name in ("mask-strip+heal", "mine+heal")]
    assert {attack.label for attack in schemes.tested_by(breaks)} == {"mask-strip+heal"}


def test_a_row_keeps_its_rank_under_the_suite_that_it_cites_and_holds_only_under_the_current_one():
    earlier, current = (judged(row("x", "sem", 0.1, without=["heal"], suite=name)) for name in (None, SUITE))
    assert (earlier.rank, current.rank) == (1, None)
    assert earlier.doubts[0].missing == "not run: heal"


@pytest.mark.parametrize("track", TRACKS.values(), ids=TRACKS)
def test_the_current_suite_has_the_matrixs_attacks_in_their_current_versions(track):
    current = {name: built_in("attacks")[name]["version"] for name in track.matrix["attacks"]}
    assert list(SUITES[SUITE][track.name].items()) == list(current.items()), "Update configs/suites.yaml."
    assert any(built_in("attacks")[name]["scales"] for name in current)
