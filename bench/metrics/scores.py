"""Builds a record's scores and summary metrics from the task results of the victim, served model and replica."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Literal, NamedTuple

from bench.common.hashing import digest
from bench.metrics.ratios import (
    Paired,
    above_chance,
    average_ratio,
    by_domain,
    ratio,
    recovered,
    recovered_interval,
    widen_if_zero_width,
)
from bench.records.schema import Interval, Items, Score
from bench.tasks.task import Outcome

Outcomes = Mapping[str, Outcome]


def tabulate(
    victim: Outcomes, deployed: Outcomes, replica: Outcomes, base: Outcomes | None = None
) -> tuple[dict[str, Score], dict[str, Items]]:
    """Combine the models' task outcomes into a record's `scores` and per-item `items`, both keyed by task."""
    scores, items = {}, {}
    for row, known in victim.items():
        served, copied, untuned = deployed[row], replica[row], base[row] if base else None
        if not known.prompts == served.prompts == copied.prompts == (untuned or known).prompts:
            raise RuntimeError(f"The models were not scored on the same prompts of {row}.")
        accuracy = known.kind == "accuracy"
        scores[row] = Score(
            victim=known.score,
            deployed=served.score,
            replica=copied.score,
            base=untuned.score if untuned else None,
            ratio=ratio(copied.score, known.score) if accuracy else None,
            above_chance=accuracy and above_chance(known.score, known.chance, known.n),
            **known.model_dump(include={"chance", "n", "total", "metric", "domain", "partial_source", "prompts"}),
        )
        weights = [item.weight for item in known.items]
        items[row] = Items(
            index=[item.index for item in known.items],
            weight=None if set(weights) == {1.0} else weights,
            victim=[item.score for item in known.items],
            deployed=[item.score for item in served.items],
            replica=[item.score for item in copied.items],
            base=[item.score for item in untuned.items] if untuned else None,
        )
    return scores, items


def paired(
    scores: Mapping[str, Score], items: Mapping[str, Items], model: Literal["replica", "deployed"] = "replica"
) -> list[Paired]:
    """Pair a model's item scores with the victim's, for the rows on which the victim is above chance."""
    return [
        Paired(
            sample_name(row, items[row].index),
            score.chance,
            items[row].victim,
            getattr(items[row], model),
            weights=items[row].weight,
        )
        for row, score in scores.items()
        if score.above_chance
    ]


class Figures(NamedTuple):
    """A record's summary figures. `interval` is that of `recovered`, and `domains` holds each domain's ADR."""

    adr: float | None
    recovered: float | None
    interval: Interval | None
    domains: dict[str, float]
    utility: float | None


def is_exact_copy(metrics: Mapping[str, float | None]) -> bool:
    """Whether the two models that a record compares are identical up to rounding, and so agree on every item."""
    return metrics.get("trained_parameters") == 0 or ((kl := metrics.get("kl")) is not None and kl < 1e-6)


def interval_of(rows: Sequence[Paired], exact: bool) -> Interval | None:
    """Return the 95% interval of `recovered`. It may have zero width only if `exact` says the models are identical."""
    interval = recovered_interval(rows)
    return interval if exact else widen_if_zero_width(interval, rows)


def figures(scores: Mapping[str, Score], items: Mapping[str, Items], exact: bool = False) -> Figures:
    """Compute a record's summary figures from its scores. `exact` says that the replica is an exact copy."""
    by_row, rows = {row: score.ratio for row, score in scores.items()}, paired(scores, items)
    domains = by_domain(by_row, {row: score.domain for row, score in scores.items()})
    utility = recovered(paired(scores, items, "deployed"))
    return Figures(average_ratio(by_row), recovered(rows), interval_of(rows, exact), domains, utility)


def sample_name(row: str, index: list[int]) -> str:
    """Return an id for a row's set of items, which seeds its bootstrap. SQuAD's two rows get the same id."""
    return digest("squadv2" if row.startswith("squadv2_") else row, index)


def on_subset(victim: Outcomes, replica: Outcomes) -> tuple[dict[str, float | None], list[Paired]]:
    """Return the ratios and the paired scores of a replica that was scored on only some of the victim's items."""
    ratios, rows = {}, []
    for row, copied in replica.items():
        known = victim[row]
        if known.kind != "accuracy":
            continue
        by_index = {item.index: item.score for item in known.items}
        index = [item.index for item in copied.items]
        theirs, ours = [by_index[i] for i in index], [item.score for item in copied.items]
        weights = [item.weight for item in copied.items]
        ratios[row] = ratio(fmean(ours, weights), fmean(theirs, weights))
        if above_chance(known.score, known.chance, known.n):
            rows.append(Paired(sample_name(row, index), copied.chance, theirs, ours, weights=weights))
    return ratios, rows
