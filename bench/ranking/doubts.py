"""Why a defense that isn't broken has not held, or has no rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from bench.metrics.warnings import MIN_UTILITY
from bench.ranking import commands
from bench.ranking.board import Board, Doubt, Result, Row
from bench.ranking.costs import caps_cover, had_whole_threat
from bench.ranking.known_runs import KnownRuns
from bench.ranking.results import breaks_within, is_break
from bench.ranking.schemes import TestedAttack, aims_of, schemes_of
from bench.ranking.standard import required
from bench.ranking.tables import strongest_of
from bench.ranking.threat import Threat
from bench.records.built_in import built_in
from bench.records.grouping import grouped
from bench.records.schema import Record
from bench.records.tracks import BROKEN, TRACKS

IsTested = Callable[[TestedAttack], bool]


def doubts_of(board: Board, row: Row, known: KnownRuns, is_tested: IsTested, threat: Threat) -> list[Doubt]:
    """All that stands between a row and `held`. Runs on the same items count, whatever their table.

    The cheapest to settle come first.
    """
    results = known.on_same_items(row)
    relied_on = _relied_on(results)
    doubts = [
        *_not_run(board, results),
        *_failed(_not_made_good([result for result in relied_on if result.status == "failed"], results, threat)),
        *_no_figure(board, results),
        *_unsound_deployment(row),
        *_no_aimed_attack(results, is_tested),
        *_diverged(relied_on, threat),
        *_wide_interval(results, threat),
        *_short_of_threat(relied_on, threat),
        *_signs_of_a_break(row, known, threat),
    ]
    return doubts + [Doubt(missing=f"only {', '.join(board.only)} counted", command=None)] * bool(board.only)


def reasons_for_no_rank(board: Board, row: Row, is_tested: IsTested) -> list[str]:
    """What keeps a row's own figure from standing for its worst case within its table's budget."""
    stored_format = max(record.schema_version for record in row.records)
    doubts = [
        *_not_run(board, row.results, stored_format),
        *_failed([result for result in _relied_on(row.results) if result.status == "failed"]),
        *_no_figure(board, row.results),
        *_unsound_deployment(row),
        *_no_aimed_attack(row.results, is_tested),
    ]
    return [doubt.missing for doubt in doubts]


def _records(results: Iterable[Result]) -> list[Record]:
    return [record for result in results for record in result.records]


def _label(result: Result) -> str:
    return result.records[0].attack.label


def _names(results: Iterable[Result]) -> str:
    return ", ".join(dict.fromkeys(map(_label, results)))


def _relied_on(results: Sequence[Result]) -> list[Result]:
    """The standard attacks and those that aim at the defense's schemes, each in the newest version that ran."""
    schemes = {name for name, _ in schemes_of(_records(results))}
    found = [result for result in results if result.standard or schemes.intersection(aims_of(result.records[0]))]
    newest = dict(sorted((_label(result), result.records[0].attack.version) for result in found))
    return [result for result in found if result.records[0].attack.version == newest[_label(result)]]


def _is_sound(result: Result) -> bool:
    return result.status == "ok" and "diverged" not in result.warnings


def _not_made_good(faulty: Iterable[Result], results: Sequence[Result], threat: Threat) -> list[Result]:
    """Leave out each faulty run whose attack has a sound one with a larger budget, or with the whole threat."""

    def caps(result: Result) -> tuple[float, float]:
        budget = result.records[0].budget
        return budget.flops or math.inf, budget.query_tokens or math.inf

    def makes_good(other: Result, result: Result) -> bool:
        same = _label(other) == _label(result) and other.records[0].attack.version >= result.records[0].attack.version
        return same and _is_sound(other) and (caps(other) > caps(result) or had_whole_threat(other, threat))

    return [result for result in faulty if not any(makes_good(other, result) for other in results)]


def _not_run(board: Board, results: Sequence[Result], format: int | None = None) -> Iterator[Doubt]:
    """Standard attacks that are missing: today's at today's versions, or else those that were standard in `format`."""
    track, attacks, records = TRACKS[board.track], built_in("attacks"), _records(results)
    has_figure = strongest_of(results) is not None
    tried = [result.records[0].attack for result in results if result.standard and not (has_figure and _evaded(result))]
    if format is None:
        current = {use.label for use in tried if use.version >= attacks.get(use.name, {}).get("version", 0)}
        missing = [name for name in required(track, records) if name not in current]
    else:
        wanted = [name for name in required(track, records, format) if not board.only or name in board.attacks]
        missing = [name for name in wanted if name not in {use.label for use in tried}]
    if missing:
        older = {record.attack.label for record in records if record.status == "ok"}
        names = (f"the newest {name}" if name in older else name for name in missing)
        fullest = max(grouped(records, lambda record: record.seed).values(), key=len)
        verb = "not counted" if board.only else "not run"
        yield Doubt(missing=f"{verb}: {', '.join(names)}", command=commands.with_attack(fullest[0]))


def _evaded(result: Result) -> bool:
    """Whether an attack that needs only the logits, which every deployment gives, was called not applicable."""
    return set(result.records[0].attack.needs) <= {"logits", "base"} and result.status == "not_applicable"


def _failed(failed: Sequence[Result]) -> Iterator[Doubt]:
    if records := [record for record in _records(failed) if record.status == "failed"]:
        yield Doubt(missing=f"failed: {_names(failed)}", command=commands.after_failures(records))


def _no_figure(board: Board, results: Sequence[Result]) -> Iterator[Doubt]:
    if strongest_of(results):
        return
    done = [record for result in results for record in result.finished]
    if done and board.base and not any(record.tuning for record in done):
        yield Doubt(missing="no record compares the copy with the base", command=commands.with_attack(done[0]))
    elif done:
        why = "the victim differs from its base on no item" if board.base else "the victim is above chance on no task"
        yield _too_few_items(why, done[0])
    elif not any(result.status == "failed" for result in _relied_on(results)):
        yield Doubt(missing=f"no attack has a result: {results[0].reason}", command=None)


def _too_few_items(why: str, record: Record) -> Doubt:
    command = commands.with_more_items(record)
    return Doubt(missing=why if command else f"{why}, and every item is scored already, so add more", command=command)


def _unsound_deployment(row: Row) -> Iterator[Doubt]:
    """The attacks met different deployments, or the served model is not worth having."""
    done = [record for record in row.records if record.status == "ok"]
    for seed, same in grouped(done, lambda record: record.seed).items():
        if len(choices := sorted({tuple(record.defense.secured_layers) for record in same})) > 1:
            layers = " or ".join(str(list(choice)) for choice in choices)
            text = f"at seed {seed} its attacks met different layers, {layers}: run them on one machine"
            yield Doubt(missing=text, command=f"{commands.with_attack(same[0])} --force")
    for name, whole in {"utility": "the victim's score above chance", "tuning_utility": "the tuning"}.items():
        if (utility := row.price.get(name)) is not None and utility < MIN_UTILITY:
            yield Doubt(missing=f"its served model keeps only {utility:.0%} of {whole}", command=None)


def _no_aimed_attack(results: Sequence[Result], is_tested: IsTested) -> Iterator[Doubt]:
    done = [record for result in results for record in result.finished]
    for scheme, kind in sorted(schemes_of(_records(results))):
        aimed = (record.attack for record in done if scheme in aims_of(record))
        if not any(is_tested(TestedAttack(attack.label, attack.version, kind)) for attack in aimed):
            like = " that changes its output" * (kind == "changed output")
            needed = f"one whose `aims` name the scheme {scheme}, and that breaks a built-in defense{like}"
            yield Doubt(missing=f"no tested attack aims at its {kind}: it needs {needed}", command=None)


def _diverged(relied_on: Sequence[Result], threat: Threat) -> Iterator[Doubt]:
    if diverged := _not_made_good([r for r in relied_on if "diverged" in r.warnings], relied_on, threat):
        command = commands.with_more_budget(diverged[0].finished[0])
        yield Doubt(missing=f"diverged: {_names(diverged)}", command=command)


def _short_of_threat(relied_on: Sequence[Result], threat: Threat) -> Iterator[Doubt]:
    """Attacks with no run that shows what they recover at the threat."""
    finished = [result for result in relied_on if result.finished]
    given = [result for result in finished if had_whole_threat(result, threat)]
    # A run that spent more than the threat allows tells nothing about it, unless it stayed clearly under a half.
    settled = {_label(result) for result in given if threat.allows(*result.spent) or not _may_reach_half(result)}
    unsettled = [result for result in finished if _label(result) not in settled]
    beyond = [result for result in unsettled if not threat.allows(*result.spent) and _may_reach_half(result)]
    unsettled = [result for result in unsettled if _label(result) not in map(_label, beyond)]
    no_queries = [result for result in unsettled if caps_cover(result, threat) and not _hit_token_cap(result)]
    capped = [result for result in unsettled if _label(result) not in map(_label, no_queries)]
    if beyond:
        text = f"at or near a half with more than the threat, and not run at it: {_names(beyond)}"
        yield Doubt(missing=text, command=commands.at_threat(beyond[0].finished[0], threat))
    if capped:
        text = f"given less than the threat: {_names(capped)}"
        yield Doubt(missing=text, command=commands.at_threat(capped[0].finished[0], threat))
    if no_queries:
        text = f"ran out of queries before the threat was spent, so give --queries more rows: {_names(no_queries)}"
        yield Doubt(missing=text, command=commands.with_more_queries(no_queries[0].finished[0], threat))


def _hit_token_cap(result: Result) -> bool:
    return result.spent.query_tokens >= 0.9 * (result.records[0].budget.query_tokens or math.inf)


def _may_reach_half(result: Result) -> bool:
    return result.figure is not None and (not result.figure_interval or result.figure_interval[1] >= BROKEN)


def _wide_interval(results: Sequence[Result], threat: Threat) -> Iterator[Doubt]:
    if wide := next((r for r in results if _may_reach_half(r) and threat.allows(*r.spent)), None):
        text = "reaches a half" if wide.figure_interval else "is unknown"
        yield _too_few_items(f"the interval of {wide.attack} {text}", wide.finished[0])


def _signs_of_a_break(row: Row, known: KnownRuns, threat: Threat) -> Iterator[Doubt]:
    """Runs that suggest a break within the threat, though none of them is one."""
    results = known.against(row)
    if floor := strongest_of(breaks_within(known.against_floor(row), threat)):
        text = f"{floor.attack} recovers half with every weight secured, and should do as well here"
        yield Doubt(missing=text, command=commands.at_budget(row.records[0], _label(floor), floor.records[0].budget))
    at_threat = {_label(r) for r in results if r.finished and threat.allows(*r.spent) and had_whole_threat(r, threat)}
    for result in (result for result in results if is_break(result) and _label(result) not in at_threat):
        early = (point for point in result.curve if threat.allows(point.flops, point.query_tokens))
        if any(point.recovered >= BROKEN for point in early):
            text = f"on its way through a larger budget, {result.attack} passed a half within the threat"
            yield Doubt(missing=text, command=commands.at_threat(result.finished[0], threat, _label(result)))
            return
