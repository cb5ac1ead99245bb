"""Verdicts, tracks and the attacker's cost, on records with known figures."""

import json
import shlex

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from made_up_records import THREAT, record, row
from typer.main import get_command

import bench
from bench.cli.main import app
from bench.records.built_in import built_in
from bench.records.tracks import BASE, PRIVATE

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
BASED = {"base": "some/base"}
SMALL = {"budget": {"query_tokens": 400_000, "flops": 1e12}, "cost": {"query_tokens": 9, "flops": 1e12, "steps": 50}}


def judged(records, defense="x", **options):
    board = bench.leaderboard(records, **{"threat": THREAT, **options}).boards[0]
    return next(found for found in board.rows if found.defense == defense)


def page(records, format="md"):
    return bench.render_leaderboard(bench.leaderboard(records, threat=THREAT), format)


@pytest.mark.parametrize(("track", "fields"), [(PRIVATE, {}), (BASE, BASED)])
def test_a_complete_row_holds_and_one_attack_alone_breaks(track, fields):
    attack = track.attacks[-1]
    (board,) = bench.leaderboard(row("x", attack, 0.2, **fields), threat=THREAT).boards
    assert (board.track, board.rows[0].verdict, board.rows[0].strongest.measure) == (track.name, "held", track.figure)
    broken = judged([record("x", "anything", 0.5, **fields)])
    assert (broken.verdict, broken.rank, broken.doubts) == ("broken", 1, [])


@pytest.mark.parametrize(
    ("records", "missing", "flags"),
    [
        (row("x", "sem", 0, without=["table"]), "not run: table", "--attack auto"),
        ([*row("x", "sem", 0, without=["sem-tuned"]), record("x", "sem-tuned", version=3)], "newest sem-tuned", "auto"),
        ([*row("x", "sem", 0), record("x", "sem", status="failed", seed=1)], "failed: sem", "--attack sem"),
        (
            [*row("x", "sem", 0), record("x", "sem", seed=1, warnings=["diverged"])],
            "diverged: sem",
            "--budget 0.50536s",
        ),
        (
            [*row("x", "sem", 0.1, without=["heal"]), record("x", "heal", **SMALL)],
            "given less than the threat",
            "auto --budget 0.05s --query-tokens 400000",
        ),
        (row("x", "sem", 0.48), "the interval of sem reaches a half", "--limit 1600"),
        (row("x", "sem", 0, releases=True), "no tested attack aims at its release", None),
        (row("x", "sem", 0, changes_output=True), "no tested attack aims at its changed output", None),
        (row("x", "sem", 0, utility=0.7), "keeps only 70%", None),
        ([*row("x", "sem", 0), record("fully-secured", "heal", 0.48)], "the interval of heal", "x --attack auto --lim"),
        ([*row("x", "sem", 0, without=["ft-all"]), record("x", "ft-all", status="not_applicable")], "ft-all", "auto"),
    ],
)
def test_an_open_row_says_what_is_missing_and_what_would_settle_it(records, missing, flags):
    found = judged(records)
    (doubt,) = found.doubts
    assert (found.verdict, missing in doubt.missing) == ("open", True)
    if flags:
        assert flags in doubt.command
        _, name, *words = shlex.split(doubt.command)
        get_command(app).commands[name].make_context(name, words)


def test_an_attack_is_required_only_where_it_may_apply():
    assert judged(row("x", "sem", 0, without=["taylor-invert"])).verdict == "held"
    assert judged(row("x", "ft-all", 0, without=["sem", "sem-tuned"], secured=1)).verdict == "held"
    assert judged(row("x", "ft-all", 0, without=["sem", "sem-tuned"], secured=0.9)).verdict == "open"


def test_a_release_holds_only_against_a_tested_attack_that_aims_at_it():
    own, defense = {"needs": ["release"], "aims": ["x"]}, row("x", "sem", 0, releases=True)
    tried = [*defense, record("x", "mine", releases=True, **own)]
    assert (judged(tried).verdict, judged(tried).rank) == ("open", None)
    assert judged([*tried, record("none", "mine", 1, **own), record("straw", "mine", 1, **own)]).verdict == "open"
    assert judged([*tried, record("solid", "mine:rank=9", 1, **own)]).verdict == "open"
    proven = [*tried, record("solid", "mine", 1, **own)]
    assert judged(proven).verdict == judged(proven, defenses="x").verdict == "held"
    for fault in ({"status": "failed"}, {"warnings": ["diverged"]}):
        assert judged([*proven, record("x", "mine", releases=True, seed=1, **own, **fault)]).verdict == "open"
    elsewhere = [*defense, record("x", "mine", releases=True, aims=["other"]), record("solid", "mine", 1)]
    assert judged(elsewhere).verdict == "open"


def test_an_attack_that_breaks_a_published_defense_is_tested():
    assert judged([*row("taylormlp", "taylor-invert", 0.1, releases=True)], "taylormlp").verdict == "held"


def test_a_filter_on_attacks_earns_no_held():
    assert judged(row("x", "sem", 0.9), attacks="ft-all").verdict == "open"


SHARES = st.sampled_from([-0.1, 0.0, 0.3, 0.48, 0.5, 0.95])
DOUBTS = st.sampled_from([[], [], [], [], [], ["still_improving"], ["diverged"]])


@st.composite
def rows(draw):
    """One defense's records on either track, most of which would let it hold."""
    fields = {**draw(st.sampled_from([{}, BASED])), "releases": draw(st.sampled_from([False, False, True]))}
    attacks = (BASE if "base" in fields else PRIVATE).attacks
    odd = draw(st.sampled_from(attacks))
    state = {"status": draw(st.sampled_from(["ok", "ok", "failed", "not_applicable"])), "warnings": draw(DOUBTS)}
    usual = [record("x", attack, **fields) for attack in attacks if attack not in (odd, "taylor-invert")]
    if built_in("attacks")[odd]["aims"] and not fields["releases"]:
        state["status"] = "not_applicable"
    return [*usual, record("x", odd, draw(SHARES), **state, **fields)], fields


@seeded
@given(rows(), st.data())
def test_removing_or_failing_a_standard_attack_never_makes_a_row_hold(drawn, data):
    records, fields = drawn
    gone = data.draw(st.sampled_from([records[-1], records[-1], *records]))
    rest = [other for other in records if other is not gone]
    assert judged([*rest, record("x", gone.attack.label, status="failed", **fields)]).verdict != "held"
    assert judged(rest).verdict != "held" or judged(records).verdict == "held"


def test_the_floor_is_shown_and_a_break_that_is_no_worse_says_so():
    records = [record(name, "base-distill", share, **BASED) for name, share in [("fully-secured", 0.6), ("x", 0.6)]]
    records.append(record("thin", "base-fill", 0.95, **BASED))
    assert [judged(records, name).at_floor for name in ("x", "thin", "fully-secured")] == [True, False, False]
    assert "x (60% by base-distill, no worse than securing everything)" in page(records)
    assert "The answers alone give the model away" in page(records)
    assert "alone give" not in page([record("fully-secured", "base-distill", 0.4, **BASED)])


def test_the_cost_is_the_cheapest_finished_break_under_any_budget_or_else_what_was_spent():
    held = row("x", "sem", 0.1, cost={"query_tokens": 1000, "flops": 3.9576e12, "seconds": 13})
    cost = judged(held, gpu_price=36).cost
    assert (cost.breaks, cost.query_tokens, cost.h100_seconds, cost.dollars) == pytest.approx((False, 1000, 0.01, 1e-4))
    assert (cost.seconds, cost.hardware) == (13, "cpu")

    def larger(flops, **fields):
        budget, cost = {"flops": 1e15}, {"query_tokens": 5000, "flops": flops}
        return record("x", "big", 0.9, group="other", budget=budget, cost=cost, **fields)

    dear = judged([*held, larger(9e14, seed=1), larger(5e14, version=2)])
    assert (dear.verdict, dear.cost.breaks, dear.cost.flops) == ("open", True, 5e14)
    on_its_way = judged([*held, larger(9e14, half_at=8e12)])
    assert (on_its_way.verdict, on_its_way.cost.flops) == ("open", 9e14)
    assert judged([*held, larger(1e13)]).verdict == "broken"
    assert not judged([*held, larger(1e13, **BASED)]).cost.breaks
    with pytest.raises(bench.InputError, match="--gpu-price"):
        judged(held, gpu_price=-1)


def test_two_bases_and_the_two_tracks_never_share_a_table():
    twins = [record(name, "base-fill", 0.9, **BASED) for name in "ab"]
    for found, digest in zip(twins, ("one", "other"), strict=True):
        found.provenance.base_digest = digest
    boards = bench.leaderboard([*twins, record("c", "base-fill", base="third"), record("d", "sem")]).boards
    assert sorted((b.rows[0].defense, len(b.rows), b.track) for b in boards) == [
        *((name, 1, "base") for name in "abc"),
        ("d", 1, "private"),
    ]


def test_version_1_records_of_a_tuned_model_are_judged_by_the_bases_kl():
    def old(defense, attack, **metrics):
        found = record(defense, attack, 0.95)
        found.metrics.update(metrics)
        return found.model_copy(update={"schema_version": 1, **BASED})

    records = [old("a", "base-init", base_kl=4.0, base_kl_closed=0.75), old("b", "sem", kl=3.6)]
    assert [(judged(records, name).verdict, judged(records, name).strongest.figure) for name in "ab"] == [
        ("broken", 0.75),
        ("open", pytest.approx(0.1)),
    ]
    assert [judged([*records, old("c", "base-init", base_kl_closed=0.99)], name).rank for name in "ac"] == [1, 2]
    assert "75.0% (base_kl_closed)" in page(records, "static")
    assert (judged(records[1:], "b").verdict, judged(records[1:], "b").strongest) == ("open", None)


@pytest.mark.parametrize("format", ["md", "latex", "static", "csv", "json"])
def test_every_format_has_every_verdict(format):
    text = page([*row("a", "sem", 0.1), record("b", "sem", 0.9), record("c", "sem", 0.1)], format)
    found = {
        "md": ["| held |", "| not broken up to 400k tokens |", "| broken |"],
        "latex": ["held &", "not broken up to 400k tokens &", "broken &"],
        "static": ['"verdict held">held<', '"verdict open">not broken up to 400k tokens<', '"verdict broken">broken<'],
        "csv": [",a,held,", ",c,open,", ",b,broken,"],
        "json": [f'"verdict": "{verdict}"' for verdict in ("held", "open", "broken")],
    }
    assert sorted(found[format], key=text.index) == found[format]
    assert format != "json" or json.loads(text)["boards"][0]["track"] == "private"
