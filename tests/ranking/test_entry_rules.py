"""What an entry must hold, given the suite that its records cite, their budgets and their chains."""

import pytest
from made_up_records import record, row, run_of

import bench
from bench.ranking.entries import Header
from bench.ranking.entry_rules import rule_violations
from bench.runner.specs import create_one

REGISTRY = bench.Registry()
UNCHECKED = {"profile": "made-up"}
"""Parameters are checked only under a built-in profile."""


def violations(records):
    header = Header(kind="defense", name="x", source=None, claims=[], ids=[])
    return list(rule_violations(header, records, REGISTRY))


@pytest.mark.parametrize(
    ("suite", "problems"),
    [(None, []), ("standard-2", []), *((name, ["it lacks heal"]) for name in ("standard-3", "?"))],
)
def test_an_entry_needs_the_attacks_of_its_own_suite(suite, problems):
    assert violations(row("x", "sem", 0.1, without=["heal"], suite=suite, **UNCHECKED)) == problems


def test_a_higher_rung_needs_no_other_attack_but_other_items_do():
    first, top = row("x", "sem", 0.1, **UNCHECKED), {**run_of(1e15), **UNCHECKED, "group": "top"}
    assert violations([*first, record("x", "heal", 0.2, **top)]) == []
    assert "it lacks ft-all" in violations([*first, record("x", "heal", 0.2, items="other", **top)])[0]


@pytest.mark.parametrize(
    ("label", "problem"),
    [("table+heal:rate=0.5", ""), ("table+heal", "was run as table+heal:rate=0.5"), ("heal", "is labelled heal")],
)
def test_a_chains_label_must_say_what_ran(label, problem):
    chain, found = create_one(REGISTRY.attacks, "table+heal:rate=0.5", {}), record("x", "sem", 0.9)
    ran = {"name": chain.name, "params": chain.params, "version": chain.version, "label": label}
    found.attack = found.attack.model_copy(update=ran)
    text = "".join(violations([found]))
    assert (problem in text, bool(text)) == (True, bool(problem))
