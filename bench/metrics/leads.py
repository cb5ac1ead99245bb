"""Confidence intervals for a cell's figure over several seeds, and tests of whether one cell beats another."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import product

import numpy as np

from bench.common.hashing import digest
from bench.metrics.ratios import Paired, Totals, may_exceed_zero, ratio_interval, recovered
from bench.metrics.scores import interval_of, is_exact_copy, paired
from bench.metrics.seeds import RowsBySeed, SeedVariance, seed_variance, widen_for_seeds
from bench.metrics.tuning import tuning_interval, tuning_rows
from bench.records.schema import Interval, Record


def recovered_over_seeds(records: Sequence[Record]) -> Interval | None:
    """Return the 95% interval, over items and seeds, of the mean `recovered` of one cell's records."""
    return _over_seeds(records, [paired(records[0].scores, record.items) for record in records], interval_of)


def figure_over_seeds(records: Sequence[Record]) -> Interval | None:
    """Return the 95% interval, over items and seeds, of the track's figure: `recovered` or `tuning_recovered`."""
    tuning = records[0].tuning
    if not (seeds := _rows(records, records[0])):
        return None
    return _over_seeds(records, seeds, partial(tuning_interval, tuning) if tuning else interval_of)


def _over_seeds(
    records: Sequence[Record], seeds: RowsBySeed, over_items: Callable[[Sequence[Paired], bool], Interval | None]
) -> Interval | None:
    rows = _mean_rows(seeds)
    mean, interval = recovered(rows), over_items(rows, all(is_exact_copy(record.metrics) for record in records))
    return None if mean is None or interval is None else widen_for_seeds(mean, interval, seed_variance(seeds))


class SeedScores:
    """Compares one cell's records, one per seed, with other cells'. The bootstrap is computed once and reused."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records
        self._totals: dict[Hashable, tuple[Totals, list[SeedVariance]] | None] = {}

    def pairs_with(self, other: SeedScores) -> bool:
        """Whether both cells have results on the same items or texts, so that a paired test is possible."""
        return self._items == other._items and bool(self._totals_on_rows_of(self) and other._totals_on_rows_of(self))

    def leads(self, other: SeedScores) -> bool:
        """Whether this cell recovers significantly more than `other`, and also more than chance or the base model."""
        # Two or three seeds far apart give their mean a wide interval, so a lead in every pair of seeds counts too.
        return self._beats_chance and (
            self._significantly_above(other)
            or all(ours._significantly_above(theirs) for ours, theirs in product(self._seeds, other._seeds))
        )

    def lead_over(self, other: SeedScores | None) -> Interval | None:
        """Return the 95% interval of how much more this cell recovers than `other`, or than chance if that is None."""
        if not (found := self._lead(other)):
            return None
        gained, available, spreads = found
        interval = ratio_interval(gained, available)
        return interval and widen_for_seeds(float(gained[0] / available[0]), interval, spreads)

    @cached_property
    def _items(self) -> str | None:
        """A hash of the scored items' indices, or None if the figure is computed from KL divergence on texts."""
        record = self._records[0]
        on_texts = record.tuning and record.tuning.basis != "scores"
        return None if on_texts else digest({row: items.index for row, items in record.items.items()})

    @cached_property
    def _seeds(self) -> list[SeedScores]:
        return [SeedScores([record]) for record in self._records] if self._records[1:] else [self]

    @cached_property
    def _beats_chance(self) -> bool:
        return self._significantly_above(None) or all(seed._significantly_above(None) for seed in self._seeds)

    def _significantly_above(self, other: SeedScores | None) -> bool:
        """Whether the whole interval of this cell's lead over `other`, or over chance, is above zero."""
        if not (found := self._lead(other)) or not may_exceed_zero(*found[:2]):
            return False  # The seeds could only widen the interval.
        return (lead := self.lead_over(other)) is not None and lead[0] > 0

    def _lead(self, other: SeedScores | None) -> tuple[np.ndarray, np.ndarray, list[SeedVariance]] | None:
        ours, theirs = self._totals_on_rows_of(self), other._totals_on_rows_of(self) if other else None
        if not ours or (other and not theirs):
            return None
        totals, spreads = ours
        floor, more = (theirs[0].model, theirs[1]) if theirs else (totals.floor, [])
        return totals.model - floor, totals.available, [*spreads, *more]

    def _totals_on_rows_of(self, reference: SeedScores) -> tuple[Totals, list[SeedVariance]] | None:
        """Return this cell's bootstrap totals and seed variance, on the rows that count for the cell `reference`."""
        if reference._basis not in self._totals:
            seeds = _rows(self._records, reference._records[0])
            self._totals[reference._basis] = (Totals.of(_mean_rows(seeds)), seed_variance(seeds)) if seeds else None
        return self._totals[reference._basis]

    @cached_property
    def _basis(self) -> Hashable:
        """A cache key that covers everything that `_rows` reads from its reference record."""
        record = self._records[0]
        if record.base:
            return record.tuning and record.tuning.model_dump_json(exclude={"deployed_kl", "replica_kl"})
        return tuple((row, score.chance) for row, score in record.scores.items() if score.above_chance)


def _rows(records: Sequence[Record], reference: Record) -> RowsBySeed:
    """Return each record's paired scores, on the rows that count for the record `reference`.

    The result is empty if a record lacks those scores. One record chooses the rows for all, because on another machine
    the victim may fall on the other side of a significance test.
    """
    if not reference.base:
        return [paired(reference.scores, record.items) for record in records]
    tunings = [record.tuning for record in records if record.tuning]
    if not reference.tuning or len(tunings) < len(records):
        return []
    if reference.tuning.basis == "scores":
        return [tuning_rows(reference.tuning, record.items) for record in records]
    if any(
        (own.texts, len(own.replica_kl)) != (reference.tuning.texts, len(reference.tuning.base_kl)) for own in tunings
    ):
        return []
    return [tuning_rows(reference.tuning.model_copy(update={"replica_kl": own.replica_kl}), {}) for own in tunings]


def _mean_rows(seeds: RowsBySeed) -> list[Paired]:
    """Average the model's item scores over the seeds."""
    return [replace(same[0], model=np.mean([row.model for row in same], 0)) for same in zip(*seeds, strict=True)]
