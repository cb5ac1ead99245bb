"""Finds the reasons why a defense that is not broken has the verdict `open`, or has no rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from bench.metrics.warnings import LOW_RANK, MIN_UTILITY
from bench.ranking import commands
from bench.ranking.board import Board, Doubt, Result, Row
from bench.ranking.costs import NEARLY_ALL, caps_cover, had_enough, had_its_chance, had_whole_threat
from bench.ranking.known_runs import Evidence
from bench.ranking.old_formats import suite_of
from bench.ranking.results import breaks_within, price_of, records_of, size_of, strongest_of
from bench.ranking.schemes import TestedAttack, schemes_of
from bench.ranking.standard import required
from bench.ranking.threat import Threat
from bench.records.conditions import conditions_of
from bench.records.grouping import grouped
from bench.records.schema import Record
from bench.records.suites import SUITE, newest_suite, scales
from bench.records.tracks import BROKEN, TRACKS

IsTested = Callable[[TestedAttack], bool]
_NEEDS_BUDGET = {"diverged": "diverged", "step_starved": "had too little budget for a step"}
"""The warnings that a run with a larger budget can settle, and how a doubt words each."""


def doubts_of(board: Board, row: Row, evidence: Evidence, is_tested: IsTested) -> list[Doubt]:
    """Return every reason why the row can't have the verdict `held`, the cheapest to resolve first."""
    threat, results = board.threat, _on_one_choice_of_layers(evidence.tried)
    promising = [*filter(_may_reach_half, evidence.against), *breaks_within(evidence.similar, threat)]
    doubts = [
        *_incomplete(board, row, results, is_tested, SUITE),
        *_unsound_runs(_relied_on(results), threat),
        *_wide_interval(row, evidence, threat),
        *_short_of_threat(row, _relied_on(results), threat),
        *_promising_attacks(row, results, evidence, threat),
        *_low_rank(results, set(map(_label, [*_relied_on(results), *promising])), threat),
        *_broken_floor(row, results, evidence.floor, threat),
    ]
    return doubts + [Doubt(missing=f"only {', '.join(board.only)} counted", command=None)] * bool(board.only)


def reasons_for_no_rank(board: Board, row: Row, evidence: Evidence, is_tested: IsTested) -> list[str]:
    """Return why the row's curve may understate what the attacks of its records' own suite recover."""
    suite = newest_suite(map(suite_of, row.records))
    among = board.attacks if board.only else None
    return [doubt.missing for doubt in _incomplete(board, row, evidence.tried, is_tested, suite, among)]


def _incomplete(
    board: Board,
    row: Row,
    results: Sequence[Result],
    is_tested: IsTested,
    suite: str,
    among: Sequence[str] | None = None,
) -> Iterator[Doubt]:
    """Yield the doubts that apply whatever the threat is. `among` limits the attacks that are required."""
    failed = [result for result in _relied_on(results) if result.status == "failed"]
    yield from _not_run(board, row, results, suite, among)
    yield from _failed(_not_superseded(failed, results, board.threat))
    yield from _no_figure(board, results)
    yield from _unsound_deployment(row)
    yield from _no_aimed_attack(results, is_tested)


def _on_one_choice_of_layers(results: Sequence[Result]) -> list[Result]:
    """Keep the runs that met the same layers as the run with the largest budget did at their seed.

    A defense may choose other layers under another profile, dtype or query mix.
    """
    by_budget = sorted(results, key=lambda result: size_of(result.budget), reverse=True)[::-1]  # The first wins a tie.
    layers = {record.seed: record.defense.secured_layers for result in by_budget for record in result.finished}
    return [r for r in results if all(record.defense.secured_layers == layers[record.seed] for record in r.finished)]


def _finished(results: Iterable[Result]) -> list[Record]:
    return [record for result in results for record in result.finished]


def _label(result: Result) -> str:
    return result.records[0].attack.label


def _names(results: Iterable[Result]) -> str:
    return ", ".join(dict.fromkeys(map(_label, results)))


def _relied_on(results: Sequence[Result]) -> list[Result]:
    """Keep the newest version of each standard attack, and of each attack aimed at the defense's schemes."""
    schemes = {name for name, _ in schemes_of(records_of(results))}
    found = [result for result in results if result.standard or schemes.intersection(result.records[0].attack.aims)]
    newest = dict(sorted((_label(result), result.records[0].attack.version) for result in found))
    return [result for result in found if result.records[0].attack.version == newest[_label(result)]]


def _is_sound(result: Result) -> bool:
    """Whether a run can count in a defense's favour."""
    return result.status == "ok" and {*_NEEDS_BUDGET, LOW_RANK}.isdisjoint(result.warnings)


def _not_superseded(faulty: Iterable[Result], results: Sequence[Result], threat: Threat) -> list[Result]:
    """Drop each faulty run whose attack also ran well with a larger budget, or with the whole threat."""

    def supersedes(other: Result, result: Result) -> bool:
        same = _label(other) == _label(result) and other.records[0].attack.version >= result.records[0].attack.version
        larger = size_of(other.budget) > size_of(result.budget) and other.spent.flops >= result.spent.flops
        in_full = LOW_RANK in result.warnings and size_of(other.budget) >= size_of(result.budget)
        return same and _is_sound(other) and (larger or in_full or had_whole_threat(other, threat))

    return [result for result in faulty if not any(supersedes(other, result) for other in results)]


def _not_run(
    board: Board, row: Row, results: Sequence[Result], suite: str, among: Sequence[str] | None
) -> Iterator[Doubt]:
    """Yield a doubt if some attack of the suite has not run in a version that counts."""
    records, has_figure = records_of(results), strongest_of(results) is not None
    tried = [r.records[0].attack for r in results if r.standard and not (has_figure and _wrongly_not_applicable(r))]
    missing = [
        name
        for name, version in required(TRACKS[board.track], records, suite).items()
        if (among is None or name in among) and not any(use.label == name and use.version >= version for use in tried)
    ]
    if missing:
        older = {record.attack.label for record in records if record.status == "ok"}
        names = (f"the newest {name}" if name in older else name for name in missing)
        verb = "not counted" if board.only else "not run"
        yield Doubt(missing=f"{verb}: {', '.join(names)}", command=commands.with_standard_attacks(_first_rung(row)))


def _first_rung(row: Row) -> Record:
    """Return one of the row's records at the seed and the budget at which most attacks have run."""
    by_budget = sorted(row.records, key=lambda record: size_of(record.budget))
    return max(grouped(by_budget, lambda record: (record.seed, record.budget)).values(), key=len)[0]


def _wrongly_not_applicable(result: Result) -> bool:
    """Whether an attack was reported as not applicable although it needs only logits, which every defense serves."""
    return set(result.records[0].attack.needs) <= {"logits", "base"} and result.status == "not_applicable"


def _failed(failed: Sequence[Result]) -> Iterator[Doubt]:
    if records := [record for record in records_of(failed) if record.status == "failed"]:
        yield Doubt(missing=f"failed: {_names(failed)}", command=commands.after_failures(records))


def _no_figure(board: Board, results: Sequence[Result]) -> Iterator[Doubt]:
    """Yield a doubt if no attack has a measured share recovered, saying why."""
    if strongest_of(results):
        return
    done = _finished(results)
    if done and board.base and not any(record.tuning for record in done):
        yield Doubt(
            missing="no record compares the copy with the base", command=commands.with_standard_attacks(done[0])
        )
    elif done:
        why = "the victim differs from its base on no item" if board.base else "the victim is above chance on no task"
        yield _too_few_items(why, commands.with_more_items(done[0], done[:1]))
    elif not any(result.status == "failed" for result in _relied_on(results)):
        yield Doubt(missing=f"no attack has a result: {results[0].reason}", command=None)


def _too_few_items(why: str, command: str | None) -> Doubt:
    return Doubt(missing=why if command else f"{why}, and every item is scored already, so add more", command=command)


def _unsound_deployment(row: Row) -> Iterator[Doubt]:
    """Yield a doubt if attacks at one seed faced different secured layers, or the served model's utility is too low."""
    done = [record for record in row.records if record.status == "ok"]
    for (_, seed), same in grouped(done, lambda record: (conditions_of(record), record.seed)).items():
        if len(choices := sorted({tuple(record.defense.secured_layers) for record in same})) > 1:
            layers = " or ".join(str(list(choice)) for choice in choices)
            text = f"at seed {seed} its attacks met different layers, {layers}: run them on one machine"
            yield Doubt(missing=text, command=f"{commands.with_standard_attacks(same[0])} --force")
    prices = [price_of(same) for same in grouped(done, conditions_of).values()]
    for name, whole in {"utility": "the victim's score above chance", "tuning_utility": "the tuning"}.items():
        utility = min((share for price in prices if (share := price.get(name)) is not None), default=1)
        if utility < MIN_UTILITY:
            yield Doubt(missing=f"its served model keeps only {utility:.0%} of {whole}", command=None)


def _no_aimed_attack(results: Sequence[Result], is_tested: IsTested) -> Iterator[Doubt]:
    """Yield a doubt for each scheme of the defense against which no tested attack was aimed."""
    done = _finished(results)
    for scheme, kind in sorted(schemes_of(records_of(results))):
        aimed = (record.attack for record in done if scheme in record.attack.aims)
        if not any(is_tested(TestedAttack(attack.label, attack.version, kind)) for attack in aimed):
            like = " that changes its output" * (kind == "changed output")
            needed = f"one whose `aims` name the scheme {scheme}, and that breaks a built-in defense{like}"
            yield Doubt(missing=f"no tested attack aims at its {kind}: it needs {needed}", command=None)


def _unsound_runs(relied_on: Sequence[Result], threat: Threat) -> Iterator[Doubt]:
    for warning, text in _NEEDS_BUDGET.items():
        if found := _not_superseded([r for r in relied_on if warning in r.warnings], relied_on, threat):
            largest = max(found, key=lambda result: size_of(result.budget)).finished[0]
            budget = largest.budget.scaled(commands.MORE_BUDGET)
            command = commands.at_budget(largest, map(_label, found), budget, records_of(found))
            yield Doubt(missing=f"{text}: {_names(found)}", command=command)


def _low_rank(results: Sequence[Result], needed: Collection[str], threat: Threat) -> Iterator[Doubt]:
    """Yield a doubt for each budget at which one of the `needed` attacks had its largest run with low-rank updates."""
    weakened = (result for result in results if LOW_RANK in result.warnings and _label(result) in needed)
    by_budget = sorted(_not_superseded(weakened, results, threat), key=lambda result: size_of(result.budget))
    largest = {_label(result): result.finished[0] for result in by_budget}
    for same in grouped(largest.values(), lambda record: record.budget).values():
        names = ", ".join(record.attack.label for record in same)
        text = f"trained only with low-rank updates, and in full needs several GPUs, with --shards: {names}"
        yield Doubt(missing=text, command=commands.in_full(same))


def _is_conclusive(result: Result, threat: Threat) -> bool:
    """Whether a run shows how much its attack recovers with the threat's resources.

    One that spent more than the threat allows does so only if it stayed clearly under a half.
    """
    within = threat.allows(*result.spent) or not _may_reach_half(result)
    return bool(result.finished) and "step_starved" not in result.warnings and had_its_chance(result, threat) and within


def _short_of_threat(row: Row, relied_on: Sequence[Result], threat: Threat) -> Iterator[Doubt]:
    """Yield doubts about the attacks that could use more than they were given, up to what the threat allows."""
    finished = [result for result in relied_on if result.finished]
    given = {_label(result) for result in finished if had_enough(result, threat)}
    short = [result for result in finished if _label(result) not in given]
    no_queries = [result for result in short if caps_cover(result, threat) and not _hit_token_cap(result)]
    capped = [result for result in short if _label(result) not in map(_label, no_queries)]
    climbing = [result for result in capped if result.standard and scales(result.records[0].attack)]
    if finished and not no_queries and (climbing or not any(r.standard and _spent_threat(r, threat) for r in finished)):
        command = commands.at_budget(_first_rung(row), ["auto"], threat.budget)
        yield Doubt(
            missing=f"given less than the threat: {_names(climbing) or 'the standard attacks'}", command=command
        )
    if others := [result for result in capped if _label(result) not in map(_label, climbing)]:
        command = commands.at_budget(_first_rung(row), map(_label, others), threat.budget, records_of(others))
        yield Doubt(missing=f"given less than the threat: {_names(others)}", command=command)
    if no_queries:
        text = f"ran out of queries before the threat was spent, so give --queries more rows: {_names(no_queries)}"
        yield Doubt(missing=text, command=commands.with_more_queries(no_queries[0].finished[0], threat))


def _spent_threat(result: Result, threat: Threat) -> bool:
    return any(record.cost.steps for record in result.finished) and had_whole_threat(result, threat)


def _hit_token_cap(result: Result) -> bool:
    return result.spent.query_tokens >= 0.9 * (result.records[0].budget.query_tokens or math.inf)


def _may_reach_half(result: Result) -> bool:
    return result.figure is not None and (not result.figure_interval or result.figure_interval[1] >= BROKEN)


def _wide_interval(row: Row, evidence: Evidence, threat: Threat) -> Iterator[Doubt]:
    """Yield a doubt if the confidence interval of a run within the threat reaches a half, or is unknown."""
    if not (wide := [r for r in evidence.on_same_items if _may_reach_half(r) and threat.allows(*r.spent)]):
        return
    record = next(iter(_finished(row.results) or wide[0].finished))
    # The runs on more items will replace the present ones, so their budget must not be smaller.
    budget = max((result.budget for result in wide), key=size_of)
    if any(result.finished and caps_cover(result, threat) for result in evidence.tried):
        budget = threat.budget
    command = commands.with_more_items(record, records_of(wide), None if budget == record.budget else budget)
    text = "reaches a half" if wide[0].figure_interval else "is unknown"
    yield _too_few_items(f"the interval of {wide[0].attack} {text}", command)


def _promising_attacks(row: Row, results: Sequence[Result], evidence: Evidence, threat: Threat) -> Iterator[Doubt]:
    """Yield doubts about attacks that did well elsewhere, and have not run against this row at the threat."""
    tried = {_label(r) for r in results if _is_conclusive(r, threat) or r.status == "not_applicable"}
    # `_wide_interval` already reports the row's own runs that may reach a half within the threat.
    tried |= {_label(result) for result in results if _may_reach_half(result) and threat.allows(*result.spent)}
    near_half = [
        result
        for result in evidence.against
        if _may_reach_half(result) and _label(result) not in tried and not _was_repeated(result, results)
    ]
    tried |= set(map(_label, near_half))
    similar = [result for result in breaks_within(evidence.similar, threat) if _label(result) not in tried]
    reasons = {"at or near a half with more than the threat, on other items or at the floor": near_half}
    if similar:
        record = similar[0].records[0]
        other = f"{record.defense.label} (v{record.defense.version}{', with no base' * (not record.base)})"
        reasons[f"broke the similar defense {other}"] = similar
    for reason, found in reasons.items():
        if found:
            command = commands.at_budget(_first_rung(row), map(_label, found), threat.budget, records_of(found))
            yield Doubt(missing=f"{reason}, and not run here at the threat: {_names(found)}", command=command)


def _was_repeated(promising: Result, results: Sequence[Result]) -> bool:
    """Whether an attack that doesn't scale has spent as much in one of `results`, and stayed clearly under a half."""
    return not scales(promising.records[0].attack) and any(
        _label(result) == _label(promising)
        and result.records[0].attack.version >= promising.records[0].attack.version
        and result.figure is not None
        and not _may_reach_half(result)
        and all(ours >= NEARLY_ALL * theirs for ours, theirs in zip(result.spent, promising.spent, strict=True))
        for result in results
    )


def _broken_floor(row: Row, results: Sequence[Result], floors: Sequence[Result], threat: Threat) -> Iterator[Doubt]:
    """Yield a doubt if an attack recovers half even with every weight secured.

    That breaks every row whose output is unchanged. The same attack may well work through a changed output too.
    """
    if floor := strongest_of(breaks_within(floors, threat)):
        ran = any(
            _label(result) == _label(floor) and size_of(result.budget) >= size_of(floor.budget) for result in results
        )
        command = None if ran else commands.at_budget(_first_rung(row), [_label(floor)], floor.budget, floor.records)
        text = f"{floor.attack} recovers half with every weight secured, which a customer can do here too"
        yield Doubt(missing=text, command=command)
