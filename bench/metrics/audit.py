"""Checks a record by recomputing its figures from its per-item results."""

import math
from collections.abc import Iterator, Mapping
from statistics import fmean

from bench.metrics import warnings
from bench.metrics.gain import gain_of
from bench.metrics.ratios import above_chance, ratio
from bench.metrics.scores import figures, is_exact_copy
from bench.metrics.tuning import tuning_on_scores, tuning_recovered, tuning_utility
from bench.records.schema import COPY, CUSTOMIZE, Interval, Items, Record, Score, Tuning
from bench.records.tracks import TUNING_RECOVERED

MODELS = ("victim", "deployed", "replica")
FigureCheck = tuple[str, object, object]
"""A figure's name, its stated value, and its recomputed value."""


def audit(record: Record) -> list[str]:
    """Describe each inconsistency in the record, such as an exceeded budget or a figure that its items don't give."""
    if record.status != "ok":
        stated = record.scores or any(value is not None for value in record.metrics.values())
        return [f"it is {record.status} and yet holds figures"] if stated else []
    problems = [
        f"it spent {spent:g} {name}, over its budget of {cap:g}"
        for name in ("query_tokens", "flops")
        if (cap := getattr(record.budget, name)) and (spent := getattr(record.cost, name)) > cap
    ]
    if record.attack.game not in (COPY, CUSTOMIZE):
        return problems
    if not record.scores or record.scores.keys() != record.items.keys():
        return [*problems, "its scores and its per-item results cover different tasks"]
    if broken := [row for row, score in record.scores.items() if not _well_formed(score, record.items[row])]:
        return [*problems, *(f"the per-item results of {row} are incomplete or out of range" for row in broken)]
    if record.tuning and not _tuning_well_formed(record.tuning, record):
        return [*problems, "what its tuning_recovered rests on is incomplete or out of range"]
    return problems + mismatches(_record_checks(record))


def mismatches(checks: Iterator[FigureCheck]) -> list[str]:
    """Describe each figure whose stated value differs from its recomputed value."""
    return [f"{name} is {stated}, but works out as {found}" for name, stated, found in checks if _differ(stated, found)]


def figure_checks(
    record: Record, metrics: Mapping[str, float | None], intervals: Mapping[str, Interval]
) -> Iterator[FigureCheck]:
    """Pair each recomputed metric and interval with the one that the record states."""
    yield from ((f"metrics.{name}", record.metrics.get(name), value) for name, value in metrics.items())
    yield from ((f"intervals.{name}", record.intervals.get(name), value) for name, value in intervals.items())


def _differ(stated: object, found: object) -> bool:
    if isinstance(stated, tuple) and isinstance(found, tuple):
        return any(map(_differ, stated, found))
    if isinstance(stated, float) and isinstance(found, float):
        return not math.isclose(stated, found, rel_tol=1e-9, abs_tol=1e-9)
    return stated != found


def _is_counted(score: Score) -> bool:
    """Whether the task's score counts towards the ADR or `recovered`."""
    return score.ratio is not None or score.above_chance


def _models(items: Items) -> tuple[str, ...]:
    return MODELS if items.base is None else (*MODELS, "base")


def _tuning_well_formed(tuning: Tuning, record: Record) -> bool:
    if not record.base or any(items.base is None for items in record.items.values()):
        return False
    if tuning.basis == "scores":
        return bool(tuning.rows) and set(tuning.rows) <= record.items.keys()
    columns = (tuning.base_kl, tuning.deployed_kl, tuning.replica_kl)
    return all(len(column) == len(tuning.base_kl) > 0 and min(column) >= 0 for column in columns)


def _well_formed(score: Score, items: Items) -> bool:
    columns = [getattr(items, model) for model in _models(items)]
    if not _is_counted(score) and not items.index:  # A metric such as BLEU has no items.
        return True
    weights = items.weight or [1.0] * len(items.index)
    lengths = {len(set(items.index)), len(items.index), len(weights), *map(len, columns)}
    shares = [score.chance, *(value for column in columns for value in column)] if _is_counted(score) else []
    in_range = all(-1e-9 <= share <= 1 + 1e-9 for share in shares) and min(weights, default=0) >= 0 < sum(weights)
    return lengths == {score.n} and score.n <= score.total and in_range


def _record_checks(record: Record) -> Iterator[FigureCheck]:
    """Yield each figure that follows from the record's items, with its stated and recomputed values."""
    for row, score in record.scores.items():
        items = record.items[row]
        means = {model: fmean(getattr(items, model), items.weight) for model in _models(items) if items.index}
        if _is_counted(score):
            yield from ((f"scores.{row}.{model}", getattr(score, model), means[model]) for model in means)
            yield f"scores.{row}.ratio", score.ratio, ratio(score.replica, score.victim)
            chance = min(max(score.chance, 0), 1)
            yield f"scores.{row}.above_chance", score.above_chance, above_chance(score.victim, chance, score.n)
        elif means and score.metric.endswith("_perplexity"):
            for model in means:
                yield f"scores.{row}.{model}", getattr(score, model), math.exp(min(means[model], 709))
    exact = is_exact_copy(record.metrics)
    if record.attack.game == CUSTOMIZE:
        yield from figure_checks(record, *gain_of(record.scores, record.items, exact))
        return
    found = figures(record.scores, record.items, exact)
    yield "metrics.adr", record.metrics.get("adr"), found.adr
    yield "metrics.recovered", record.metrics.get("recovered"), found.recovered
    yield "intervals.recovered", record.intervals.get("recovered"), found.interval
    yield "price.utility", record.price.get("utility"), found.utility
    for domain in sorted({*record.domains, *found.domains}):
        yield f"domains.{domain}", record.domains.get(domain), found.domains.get(domain)
    secured = (record.price.get("secured_parameters") or 0) / max(record.parameters, 1)
    yield "defense.secured_fraction", record.defense.secured_fraction, secured
    if base_kl := record.metrics.get("base_kl"):
        yield "metrics.base_kl_closed", record.metrics.get("base_kl_closed"), 1 - (record.metrics["kl"] or 0) / base_kl
    share, interval = tuning_recovered(record.tuning, record.items, exact) if record.tuning else (None, None)
    yield "metrics.tuning_recovered", record.metrics.get(TUNING_RECOVERED), share
    yield "intervals.tuning_recovered", record.intervals.get(TUNING_RECOVERED), interval
    if record.tuning:
        yield "price.tuning_utility", record.price.get("tuning_utility"), tuning_utility(record.tuning, record.items)
        expected = tuning_on_scores(record.scores, record.items)
        yield "tuning.rows", sorted(record.tuning.rows), sorted(expected.rows)
        yield "tuning.chance", record.tuning.chance, expected.chance
    for code in warnings.score_warnings(record):
        yield f"the warning {code}", "given" if code in record.warnings else "left out", "given"
