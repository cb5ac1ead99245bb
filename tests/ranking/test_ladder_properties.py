"""Properties of verdicts and costs, on generated ladders."""

from collections import Counter
from functools import cache

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from made_up_records import record, row, run_of

import bench
from bench.ranking.threat import parse_threat

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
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
    st.sampled_from([0.0, 0.2, 0.48, 0.5, 0.9]),
    st.sampled_from(RUNGS),
    st.sampled_from([1e6, 1e8]),
    STATES,
    st.sampled_from(["p", "p", "other"]),
)


@st.composite
def ladders(draw):
    """The first rung against x, some higher rungs that may fall short, and a few other runs of any kind.

    Hypothesis favours the first of each choice, and those make a ladder that holds.
    """
    *lower, last = RUNGS[: draw(st.sampled_from([3, 3, 3, 4, 2, 1]))]
    top = run("x", "heal", draw(LOW), last, state=draw(STATES), spends=draw(st.sampled_from([1.0, 1.0, 1.0, 0.1])))
    found = [*first_rung(), *(run("x", "heal", draw(LOW), flops) for flops in lower), top]
    return list({own.id: own for own in [*draw(st.lists(RUNS, max_size=2)), *found]}.values())


def standings(records):
    """Each defense's row in each table, and its cell in the overview."""
    found = bench.leaderboard(records, threat=THREAT)
    rows = [(own.defense, own) for board in found.boards for own in board.rows]
    return rows + [(own.defense, own.cells[0]) for own in found.overview.rows]


def cost_of_half(standing):
    return standing.cost.flops if standing.cost and standing.cost.breaks else float("inf")


def test_another_attacks_or_budgets_record_never_raises_the_cost_of_half_or_undoes_a_break():
    seen = Counter()

    @seeded
    @given(ladders(), RUNS, st.sampled_from(["new", "budget"]))
    def check(records, more, differs):
        more = more.model_copy(update={"id": "added"})
        if differs == "new":
            more.attack = more.attack.model_copy(update={"name": "new", "label": "new"})
        else:
            more.budget = more.budget.scaled(1.5)
        after = standings([*records, more])
        for defense, before in standings(records):
            seen[before.verdict] += 1
            for now in (now for name, now in after if name == defense):
                assert cost_of_half(now) <= cost_of_half(before)
                assert before.verdict != "broken" or now.verdict == "broken"

    check()
    assert min(seen[verdict] for verdict in ("broken", "open", "held")) > 0


def test_no_row_is_held_unless_its_ladder_reached_the_threat():
    seen = Counter()

    @seeded
    @given(ladders())
    def check(records):
        reached = {
            own.defense.deployment
            for own in records
            if (own.attack.name, own.status) == ("heal", "ok")
            and own.budget.flops >= TOP
            and (own.cost.flops >= 0.8 * TOP or own.cost.query_tokens >= 8e6)
            and not {"diverged", "low_rank"} & set(own.warnings)
        }
        for defense, standing in standings(records):
            seen[standing.verdict, DEFENSES[defense] in reached] += 1
            assert standing.verdict != "held" or DEFENSES[defense] in reached

    check()
    assert min(seen["held", True], seen["open", False]) > 0
