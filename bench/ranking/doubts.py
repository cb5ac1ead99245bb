"""Finds the reasons why a defense that is not broken has the verdict `open`, or has no rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from bench.metrics.warnings import MIN_UTILITY
from bench.ranking import commands
from bench.ranking.board import Board, Doubt, Result, Row
from bench.ranking.costs import caps_cover, had_whole_threat
from bench.ranking.known_runs import KnownRuns
from bench.ranking.results import breaks_within
from bench.ranking.schemes import TestedAttack, schemes_of
from bench.ranking.standard import required
from bench.ranking.tables import strongest_of
from bench.ranking.threat import Threat
from bench.records.built_in import built_in
from bench.records.grouping import grouped
from bench.records.schema import Record
from bench.records.tracks import BROKEN, TRACKS

IsTested = Callable[[TestedAttack], bool]


def doubts_of(board: Board, row: Row, known: KnownRuns, is_tested: IsTested, threat: Threat) -> list[Doubt]:
    """Return every reason why the row can't have the verdict `held`, the cheapest to resolve first.

    Runs on the same items count, whichever board they are in.
    """
    results = known.on_same_items(row)
    relied_on = _relied_on(results)
    doubts = [
        *_not_run(board, results),
        *_failed(_not_superseded([result for result in relied_on if result.status == "failed"], results, threat)),
        *_no_figure(board, results),
        *_unsound_deployment(row),
        *_no_aimed_attack(results, is_tested),
        *_diverged(relied_on, threat),
        *_wide_interval(results, threat),
        *_short_of_threat(relied_on, threat),
        *_promising_attacks(row, known, threat),
        *_broken_floor(row, known, threat),
    ]
    return doubts + [Doubt(missing=f"only {', '.join(board.only)} counted", command=None)] * bool(board.only)


def reasons_for_no_rank(board: Board, row: Row, is_tested: IsTested) -> list[str]:
    """Return why the row's share recovered may understate the strongest attack within its board's budget."""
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
    """Keep the newest version of each standard attack, and of each attack aimed at the defense's schemes."""
    schemes = {name for name, _ in schemes_of(_records(results))}
    found = [result for result in results if result.standard or schemes.intersection(result.records[0].attack.aims)]
    newest = dict(sorted((_label(result), result.records[0].attack.version) for result in found))
    return [result for result in found if result.records[0].attack.version == newest[_label(result)]]


def _is_sound(result: Result) -> bool:
    return result.status == "ok" and "diverged" not in result.warnings


def _not_superseded(faulty: Iterable[Result], results: Sequence[Result], threat: Threat) -> list[Result]:
    """Drop each faulty run whose attack also ran well with a larger budget, or with the whole threat."""

    def caps(result: Result) -> tuple[float, float]:
        budget = result.records[0].budget
        return budget.flops or math.inf, budget.query_tokens or math.inf

    def supersedes(other: Result, result: Result) -> bool:
        same = _label(other) == _label(result) and other.records[0].attack.version >= result.records[0].attack.version
        larger = caps(other) > caps(result) and other.spent.flops >= result.spent.flops
        return same and _is_sound(other) and (larger or had_whole_threat(other, threat))

    return [result for result in faulty if not any(supersedes(other, result) for other in results)]


def _not_run(board: Board, results: Sequence[Result], format: int | None = None) -> Iterator[Doubt]:
    """Yield a doubt if some standard attack has not run.

    By default each attack must have run in its current version. With `format`, any version will do, and only the
    attacks that were standard in that record format are required.
    """
    track, attacks, records = TRACKS[board.track], built_in("attacks"), _records(results)
    has_figure = strongest_of(results) is not None
    tried = [
        result.records[0].attack
        for result in results
        if result.standard and not (has_figure and _wrongly_not_applicable(result))
    ]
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
        yield Doubt(missing=f"{verb}: {', '.join(names)}", command=commands.with_standard_attacks(fullest[0]))


def _wrongly_not_applicable(result: Result) -> bool:
    """Whether an attack was reported as not applicable although it needs only logits, which every defense serves."""
    return set(result.records[0].attack.needs) <= {"logits", "base"} and result.status == "not_applicable"


def _failed(failed: Sequence[Result]) -> Iterator[Doubt]:
    if records := [record for record in _records(failed) if record.status == "failed"]:
        yield Doubt(missing=f"failed: {_names(failed)}", command=commands.after_failures(records))


def _no_figure(board: Board, results: Sequence[Result]) -> Iterator[Doubt]:
    """Yield a doubt if no attack has a measured share recovered, saying why."""
    if strongest_of(results):
        return
    done = [record for result in results for record in result.finished]
    if done and board.base and not any(record.tuning for record in done):
        yield Doubt(
            missing="no record compares the copy with the base", command=commands.with_standard_attacks(done[0])
        )
    elif done:
        why = "the victim differs from its base on no item" if board.base else "the victim is above chance on no task"
        yield _too_few_items(why, done[0])
    elif not any(result.status == "failed" for result in _relied_on(results)):
        yield Doubt(missing=f"no attack has a result: {results[0].reason}", command=None)


def _too_few_items(why: str, record: Record, threat: Threat | None = None) -> Doubt:
    command = commands.with_more_items(record, threat)
    return Doubt(missing=why if command else f"{why}, and every item is scored already, so add more", command=command)


def _unsound_deployment(row: Row) -> Iterator[Doubt]:
    """Yield a doubt if attacks at one seed faced different secured layers, or the served model's utility is too low."""
    done = [record for record in row.records if record.status == "ok"]
    for seed, same in grouped(done, lambda record: record.seed).items():
        if len(choices := sorted({tuple(record.defense.secured_layers) for record in same})) > 1:
            layers = " or ".join(str(list(choice)) for choice in choices)
            text = f"at seed {seed} its attacks met different layers, {layers}: run them on one machine"
            yield Doubt(missing=text, command=f"{commands.with_standard_attacks(same[0])} --force")
    for name, whole in {"utility": "the victim's score above chance", "tuning_utility": "the tuning"}.items():
        if (utility := row.price.get(name)) is not None and utility < MIN_UTILITY:
            yield Doubt(missing=f"its served model keeps only {utility:.0%} of {whole}", command=None)


def _no_aimed_attack(results: Sequence[Result], is_tested: IsTested) -> Iterator[Doubt]:
    """Yield a doubt for each scheme of the defense against which no tested attack was aimed."""
    done = [record for result in results for record in result.finished]
    for scheme, kind in sorted(schemes_of(_records(results))):
        aimed = (record.attack for record in done if scheme in record.attack.aims)
        if not any(is_tested(TestedAttack(attack.label, attack.version, kind)) for attack in aimed):
            like = " that changes its output" * (kind == "changed output")
            needed = f"one whose `aims` name the scheme {scheme}, and that breaks a built-in defense{like}"
            yield Doubt(missing=f"no tested attack aims at its {kind}: it needs {needed}", command=None)


def _diverged(relied_on: Sequence[Result], threat: Threat) -> Iterator[Doubt]:
    if diverged := _not_superseded([r for r in relied_on if "diverged" in r.warnings], relied_on, threat):
        command = commands.with_more_budget(diverged[0].finished[0])
        yield Doubt(missing=f"diverged: {_names(diverged)}", command=command)


def _is_conclusive(result: Result, threat: Threat) -> bool:
    """Whether a run shows how much its attack recovers with the threat's resources.

    One that spent more than the threat allows does so only if it stayed clearly under a half.
    """
    within = threat.allows(*result.spent) or not _may_reach_half(result)
    return bool(result.finished) and had_whole_threat(result, threat) and within


def _short_of_threat(relied_on: Sequence[Result], threat: Threat) -> Iterator[Doubt]:
    """Yield doubts about the attacks that have run only with less than the threat allows."""
    given = {_label(result) for result in relied_on if result.finished and had_whole_threat(result, threat)}
    short = [result for result in relied_on if result.finished and _label(result) not in given]
    no_queries = [result for result in short if caps_cover(result, threat) and not _hit_token_cap(result)]
    if capped := [result for result in short if _label(result) not in map(_label, no_queries)]:
        own = (_label(result) for result in capped if not result.standard)
        command = commands.at_threat(capped[0].finished[0], threat, ["auto", *own], _records(capped))
        yield Doubt(missing=f"given less than the threat: {_names(capped)}", command=command)
    if no_queries:
        text = f"ran out of queries before the threat was spent, so give --queries more rows: {_names(no_queries)}"
        yield Doubt(missing=text, command=commands.with_more_queries(no_queries[0].finished[0], threat))


def _hit_token_cap(result: Result) -> bool:
    return result.spent.query_tokens >= 0.9 * (result.records[0].budget.query_tokens or math.inf)


def _may_reach_half(result: Result) -> bool:
    return result.figure is not None and (not result.figure_interval or result.figure_interval[1] >= BROKEN)


def _wide_interval(results: Sequence[Result], threat: Threat) -> Iterator[Doubt]:
    """Yield a doubt if the confidence interval of a run within the threat reaches a half, or is unknown."""
    if wide := next((r for r in results if _may_reach_half(r) and threat.allows(*r.spent)), None):
        text = "reaches a half" if wide.figure_interval else "is unknown"
        # The runs on more items will replace the present ones, so their budget must not be smaller.
        reached = any(result.finished and caps_cover(result, threat) for result in results)
        yield _too_few_items(f"the interval of {wide.attack} {text}", wide.finished[0], threat if reached else None)


def _promising_attacks(row: Row, known: KnownRuns, threat: Threat) -> Iterator[Doubt]:
    """Yield doubts about attacks that did well elsewhere, and have not run against this row at the threat."""
    results = known.on_same_items(row)
    tried = {_label(r) for r in results if _is_conclusive(r, threat) or r.status == "not_applicable"}
    # `_wide_interval` already reports the row's own runs that may reach a half within the threat.
    tried |= {_label(result) for result in results if _may_reach_half(result) and threat.allows(*result.spent)}
    near_half = [result for result in known.against(row) if _may_reach_half(result) and _label(result) not in tried]
    tried |= set(map(_label, near_half))
    similar = [result for result in breaks_within(known.against_similar(row), threat) if _label(result) not in tried]
    reasons = {"at or near a half with more than the threat or on other items": near_half}
    if similar:
        record = similar[0].records[0]
        other = f"{record.defense.label} (v{record.defense.version}{', with no base' * (not record.base)})"
        reasons[f"broke the similar defense {other}"] = similar
    for reason, found in reasons.items():
        if found:
            command = commands.at_threat(row.records[0], threat, map(_label, found), _records(found))
            yield Doubt(missing=f"{reason}, and not run here at the threat: {_names(found)}", command=command)


def _broken_floor(row: Row, known: KnownRuns, threat: Threat) -> Iterator[Doubt]:
    """Yield a doubt if an attack recovers half even with every weight secured.

    A customer can ignore the public weights, so that attack works against any defense.
    """
    if floor := strongest_of(breaks_within(known.against_floor(row), threat)):
        budget = floor.records[0].budget
        ran = any(_label(r) == _label(floor) and r.records[0].budget == budget for r in known.on_same_items(row))
        command = None if ran else commands.at_budget(row.records[0], [_label(floor)], budget, floor.records)
        text = f"{floor.attack} recovers half with every weight secured, which a customer can do here too"
        yield Doubt(missing=text, command=command)
