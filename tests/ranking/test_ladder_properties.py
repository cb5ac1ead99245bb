"""Properties of verdicts and costs, on generated ladders."""

from functools import cache

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from made_up_records import record, row, run_of

import bench
from bench.ranking.threat import parse_threat

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=10, suppress_health_check=list(HealthCheck)
)
THREAT = ("0.8s", "10M")
TOP = parse_threat(THREAT).flops
RUNGS = [TOP / 16, TOP / 4, TOP, 4 * TOP]
DEFENSES = {"x": "same", "twin": "same", "fully-secured": "all"}
LOW = st.sampled_from([0.0, 0.2])


@cache
def run(defense, attack, share, flops, tokens=1e6, state="ok", items="p", spends=1.0):
    fields = {"status": "failed"} if state == "failed" else {"warnings": [state] * (state != "ok")}
    spent = run_of(spends * flops, tokens, cap=flops)
    return record(defense, attack, share, **spent, **fields, items=items, deployment=DEFENSES[defense])


@cache
def first_rung():
    return row("x", "sem", 0, without=["heal"], deployment="same", cost={"flops": 1e12})


STATES = st.sampled_from(["ok", "ok", "ok", "ok", "failed", "diverged", "low_rank"])
RUNS = st.builds(
    run,
    st.sampled_from(list(DEFENSES)),
    st.sampled_from(["heal", "sem", "mine"]),
    st.sampled_from([0.9, 0.0, 0.2, 0.48, 0.5]),
    st.sampled_from(RUNGS[::-1]),
    st.sampled_from([1e6, 1e8]),
    STATES,
    st.sampled_from(["p", "p", "other"]),
)


@st.composite
def ladders(draw, rungs=3, **top):
    """The first rung against x, its higher rungs, and a few other runs of any kind.

    Hypothesis always tries the case with no other run, whose verdict follows from the arguments.
    """
    *lower, last = RUNGS[:rungs]
    climbed = [*(run("x", "heal", draw(LOW), flops) for flops in lower), run("x", "heal", flops=last, **top)]
    return list({own.id: own for own in [*draw(st.lists(RUNS, max_size=3)), *first_rung(), *climbed]}.values())


def standings(records):
    """Each defense's row in each table, and its cell in the overview."""
    found = bench.leaderboard(records, threat=THREAT)
    rows = [(own.defense, own) for board in found.boards for own in board.rows]
    return rows + [(own.defense, own.cells[0]) for own in found.overview.rows]


def cost_of_half(standing):
    return standing.cost.flops if standing.cost and standing.cost.breaks else float("inf")


@pytest.mark.parametrize(("rungs", "share", "usual"), [(3, 0.2, "held"), (2, 0.2, "open"), (2, 0.6, "broken")])
def test_another_attacks_or_budgets_record_never_raises_the_cost_of_half_or_undoes_a_break(rungs, share, usual):
    seen = set()

    @seeded
    @given(ladders(rungs, share=share), RUNS, st.sampled_from(["attack", "budget"]))
    def check(records, more, differs):
        more = more.model_copy(update={"id": "added"})
        if differs == "attack":
            more.attack = more.attack.model_copy(update={"name": "new", "label": "new"})
        else:
            more.budget = more.budget.scaled(1.5)
        after = standings([*records, more])
        for defense, before in standings(records):
            seen.add(before.verdict)
            for now in (now for name, now in after if name == defense):
                assert cost_of_half(now) <= cost_of_half(before)
                assert before.verdict != "broken" or now.verdict == "broken"

    check()
    assert usual in seen


SPOILED = ("failed", "diverged", "undone", "low_rank")
SHORTFALLS = [{"rungs": 2}, {"spends": 0.1}, *({"state": state} for state in SPOILED)]


@pytest.mark.parametrize("shortfall", [{}, *SHORTFALLS], ids=str)
def test_no_row_is_held_unless_its_ladder_reached_the_threat(shortfall):
    seen = set()

    @seeded
    @given(ladders(share=0.2, **shortfall))
    def check(records):
        reached = {
            own.defense.deployment
            for own in records
            if (own.attack.name, own.status) == ("heal", "ok")
            and own.budget.flops >= TOP
            and (own.cost.flops >= 0.8 * TOP or own.cost.query_tokens >= 8e6)
            and not set(SPOILED) & set(own.warnings)
        }
        for defense, standing in standings(records):
            seen.add(standing.verdict)
            assert standing.verdict != "held" or DEFENSES[defense] in reached

    check()
    assert ("open" if shortfall else "held") in seen
