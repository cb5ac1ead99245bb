"""What a verdict takes at a given threat, on records with known figures."""

import re

import pytest
from made_up_records import THREAT, record, row, run_of

import bench
from bench.ranking.threat import as_time, parse_threat
from bench.records.tracks import PRIVATE

HOUR = 3600 * 0.4 * 989.4e12
TRAINERS = ["sem-tuned", "ft-tuned", "sem", "ft-closed", "ft-all", "heal"]


def entry(records, threat=(), defense="x"):
    rows = bench.leaderboard(records, threat=threat).overview.rows
    return next(found.cells[0] for found in rows if found.defense == defense)


def missing(found):
    return "; ".join(doubt.missing for doubt in found.doubts)


@pytest.mark.parametrize(
    ("given", "seconds", "tokens"),
    [
        ((), 3600, None),
        ("30s", 30, None),
        ("10min", 600, None),
        ("10M", 3600, 10_000_000),
        (["1.5h", "400k"], 5400, 400_000),
        (["1e6", " 2 d"], 172_800, 1_000_000),
        (50_000, 3600, 50_000),
    ],
)
def test_a_threat_is_a_time_and_perhaps_a_number_of_tokens(given, seconds, tokens):
    threat = parse_threat(given)
    assert (threat.flops, threat.query_tokens) == (pytest.approx(seconds / 3600 * HOUR), tokens)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["10m"], "minutes or millions"),
        (["1h", "2h"], "two times"),
        (["1M", "2M"], "two numbers"),
        *(([text], "such as 30s") for text in ("0s", "-1h", "soon", "", "nan", "1e999s", "0.5", "3 weeks")),
    ],
)
def test_a_wrong_threat_is_refused_before_any_work(given, message, command):
    flags = [f"--threat={value}" for value in given]
    for words in (["run"], ["leaderboard"], ["recommend", "--model", "absent", "--enclave-mb", "1"]):
        status, _, err = command(*words, *flags)
        assert (status, message in err) == (2, True)


@pytest.mark.parametrize(
    ("seconds", "text"), [(3600, "1h"), (90, "90s"), (600, "10min"), (0.05, "0.05s"), (1 / 3e4, "0.000033334s")]
)
def test_a_time_is_written_so_that_it_reads_back_as_no_less(seconds, text):
    assert as_time(seconds) == text
    assert seconds <= parse_threat(text).h100_seconds < 1.0001 * seconds


def test_a_twentieth_of_a_second_earns_no_held_at_the_default_threat():
    records = row("x", "sem", 0.1, warnings=["still_improving"])
    assert entry(records, THREAT).verdict == "held"
    found = entry(records)
    assert (found.verdict, found.row.rank) == ("open", 1)
    assert found.doubts[0].command == "bench run --defense x --attack auto --budget 1h"


@pytest.mark.parametrize(
    ("fields", "threat", "doubt"),
    [
        (run_of(HOUR), (), ""),
        (run_of(2e13, cap=1e30), (), "ran out of queries"),
        (run_of(2e13, tokens=4e5, cap=1e30, token_cap=400_000), (), "given less than the threat"),
        (run_of(HOUR, tokens=4e5, token_cap=400_000), (), "given less than the threat"),
        (run_of(HOUR, tokens=4e5, token_cap=400_000), "400k", ""),
        (run_of(2e13, tokens=4e5, cap=HOUR, token_cap=400_000), "400k", ""),
        (run_of(2e13, tokens=4e5, token_cap=400_000), "400k", "given less than the threat"),
    ],
)
def test_high_caps_alone_are_not_the_whole_threat_and_a_limit_on_queries_limits_nothing_else(fields, threat, doubt):
    found = entry(row("x", "sem", 0.1, **fields), threat)
    assert (found.verdict, doubt in missing(found)) == ("open" if doubt else "held", True)


def test_closed_forms_need_no_rerun_at_the_threat_unless_their_budget_held_them_back():
    trained = [record("x", name, 0.1, **run_of(HOUR)) for name in TRAINERS]

    def closed_forms(flops, tokens=0):
        fields = run_of(flops, tokens, steps=0, cap=2e13, token_cap=400_000)
        return [record("x", name, **fields) for name in PRIVATE.attacks if name not in TRAINERS]

    assert entry([*trained, *closed_forms(1e12)]).verdict == "held"
    assert "table" in missing(entry([*trained, *closed_forms(2e13)]))
    assert entry([*trained, *closed_forms(1e12, tokens=1000)]).verdict == "held"
    assert "table" in missing(entry([*trained, *closed_forms(1e12, tokens=399_000)]))


@pytest.mark.parametrize(
    ("threat", "verdict"), [((), "broken"), ("10M", "broken"), ("100k", "open"), ("0.01s", "open")]
)
def test_a_break_counts_only_within_the_threat_and_one_beyond_it_clears_nothing(threat, verdict):
    found = entry(row("x", "sem", 0.9), threat)
    assert found.verdict == verdict
    assert verdict == "broken" or "not run here at the threat: sem" in missing(found)


def test_a_run_at_the_threat_settles_a_break_beyond_it():
    found = entry([*row("x", "sem", 0.2), record("x", "sem", 0.9, **run_of(HOUR))], THREAT)
    assert (found.verdict, found.figure) == ("held", pytest.approx(0.2))


def changed(found, **fields):
    found.defense = found.defense.model_copy(update=fields)
    return found


@pytest.mark.parametrize(
    "other",
    [
        pytest.param(changed(record("x", "mine", 1, **run_of(2.1e13)), secured_layers=[0]), id="just past the threat"),
        pytest.param(changed(record("x", "mine", 1), version=0), id="an earlier version"),
        pytest.param(changed(record("twin", "mine", 1), secured_layers=[0]), id="the same layers"),
    ],
)
def test_an_attack_that_did_well_elsewhere_must_be_tried_at_the_threat(other):
    records = [changed(own, secured_layers=[0]) for own in row("x", "sem", 0.1)]
    other.provenance.command += " --plugin mine.py"
    (doubt,) = entry([*records, other], THREAT).doubts
    assert "--plugin mine.py --attack mine --budget 0.05s --query-tokens 400000" in doubt.command
    assert entry([*records, other, changed(record("x", "mine", 0.1, seed=1), secured_layers=[0])], THREAT).doubts == []


def test_a_break_with_no_base_is_a_doubt_for_a_customer_who_has_one():
    records = [*row("x", "base-fill", 0.1, base="some/base", group="tuned"), record("x", "mine", 1)]
    verdicts = {board.track: board.rows[0].verdict for board in bench.leaderboard(records, threat=THREAT).boards}
    assert verdicts == {"base": "open", "private": "broken"}


def test_a_small_sound_run_does_not_make_up_for_one_that_diverged_at_the_threat():
    records = [*row("x", "sem", 0, without=["ft-all"]), record("x", "ft-all", warnings=["diverged"])]
    small = record("x", "ft-all", budget={"query_tokens": 20_000}, cost={"flops": 1e10, "steps": 30})
    assert "diverged: ft-all" in missing(entry([*records, small], THREAT))


def test_more_items_clear_no_attack_that_was_not_run_on_them():
    more = row("x", "sem", 0.1, group="more")
    for score in (score for own in more for score in own.scores.values()):
        score.n, score.prompts = 1600, "more"
    records = [*row("x", "sem", 0.1), record("x", "mine", 0.49)]
    assert "--attack auto --attack mine --limit 1600" in entry(records, THREAT).doubts[0].command
    assert "not run here at the threat: mine" in missing(entry([*records, *more], THREAT))


def test_a_break_on_other_items_and_under_another_profile_counts_and_its_figure_is_the_one_shown():
    breaker = record("x", "mine", 0.9, group="other", profile="nightly")
    breaker.defense.params = {"samples": 8}
    for score in breaker.scores.values():
        score.prompts = "others"
    found = bench.leaderboard([*row("x", "sem", 0.1), breaker], threat=THREAT)
    assert [board.rows[0].verdict for board in found.boards] == ["broken", "broken"]
    assert [board.rows[0].broken_elsewhere for board in found.boards] == [True, False]
    assert found.overview.rows[0].cells[0].figure == pytest.approx(0.9)


def test_a_published_break_counts_for_a_table_that_lacks_it():
    published = bench.leaderboard("published", models="SmolLM2-135M", defenses="solid").records
    (weak, *_) = (own for own in published if own.attack.name == "untrained")
    (found,) = bench.leaderboard([weak]).boards[0].rows
    assert (found.verdict, found.cost.attack, found.results[0].figure < 0.5) == ("broken", "table", True)
    hidden = found.cost.result.records[0].model_copy(update={"status": "failed", "scores": {}, "metrics": {}})
    assert bench.leaderboard([weak, hidden]).boards[0].rows[0].cost.ids == found.cost.ids


def test_more_items_of_the_same_tasks_settle_a_wide_interval():
    more = row("x", "sem", 0.3, group="more")
    for score in (score for own in more for score in own.scores.values()):
        score.n, score.prompts = 1600, "more"
    assert entry(row("x", "sem", 0.48), THREAT).verdict == "open"
    assert entry([*row("x", "sem", 0.48), *more], THREAT).verdict == "held"


def test_a_changed_output_holds_only_against_an_attack_that_broke_a_built_in_changed_output():
    own = {"aims": ["x"]}
    tried = [*row("x", "sem", 0, changes_output=True), record("x", "mine", changes_output=True, **own)]
    plain = entry([*tried, record("solid", "mine", 1, **own)], THREAT)
    assert (plain.verdict, plain.row.rank) == ("open", None)
    assert entry([*tried, record("sap-dp", "mine", 1, changes_output=True, **own)], THREAT).verdict == "held"


def test_an_earlier_format_shows_a_changed_output_by_its_price():
    records = [own.model_copy(update={"schema_version": 2}) for own in row("x", "sem", 0, changes_output=None)]
    assert entry(records, THREAT).verdict == "held"
    records[0].price["kl"] = 3.0
    assert "changed output" in missing(entry(records, THREAT))


@pytest.mark.parametrize("format", ["md", "latex", "static"])
def test_no_published_page_offers_a_defense_or_sets_open_beside_a_share(format, published):
    text = bench.render_leaderboard(published, format)
    assert not re.search(r"can be used|To ship it|\bopen\W{1,30}-?\d[\d.]*\\?%", re.sub(r"<[^>]*>", " ", text))
    assert "not broken up to 55k tokens" in text


@pytest.fixture(scope="module")
def published():
    return bench.leaderboard("published", models="SmolLM2-135M", defenses=["sap-dp", "solid"])
