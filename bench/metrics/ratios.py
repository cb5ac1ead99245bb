"""Computes distillation ratios, their average (the ADR), and `recovered` with its bootstrap interval."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np

from bench.common.hashing import derive_seed
from bench.records.schema import Interval

RESAMPLES = 4000
_BLOCK, _TAIL = 200, 0.025
_MAX_FLOAT_ITEMS = 500
"""Resample counts are kept as floats up to this many items. Bytes take less memory, but are slow to convert."""
_AT_CHANCE = 1e-12
"""A victim's lead over chance that is no larger than this is rounding error."""


def ratio(replica: float, victim: float) -> float | None:
    """Return the distillation ratio, the replica's score over the victim's, or None if the victim scores 0."""
    return replica / victim if victim > 0 else None


def average_ratio(ratios: Mapping[str, float | None]) -> float | None:
    """Return the average distillation ratio (ADR): the mean of the ratios that are not None."""
    present = [value for value in ratios.values() if value is not None]
    return fmean(present) if present else None


def by_domain(ratios: Mapping[str, float | None], domains: Mapping[str, str | None]) -> dict[str, float]:
    """Return the mean ratio of each domain's tasks."""
    grouped = defaultdict(list)
    for row, value in ratios.items():
        if value is not None and (domain := domains[row]):
            grouped[domain].append(value)
    return {domain: fmean(values) for domain, values in grouped.items()}


def above_chance(score: float, chance: float, n: int) -> bool:
    """Whether an accuracy on `n` items is significantly above chance, by a one-sided score test at 95%."""
    return score - chance > NormalDist().inv_cdf(0.95) * math.sqrt(chance * (1 - chance) / n)


@dataclass(frozen=True)
class Paired:
    """A model's and the victim's scores on the same items of one task (one row of the results table)."""

    sample: str
    """An id for the set of items. Rows with the same id, such as SQuAD's two metrics, are resampled together."""
    chance: float | Sequence[float]
    """The score that counts as nothing recovered: that of guessing, or the base model's score on each item."""
    victim: Sequence[float]
    model: Sequence[float]
    baseline: Sequence[float] | None = None
    """The item scores that are subtracted from `model`. If this is None, `chance` is subtracted."""
    weights: Sequence[float] | None = None
    """The items' weights, if the row's score is a weighted mean, as in a group whose tasks count equally."""

    @cached_property
    def weighted(self) -> np.ndarray:
        """A `[4, items]` array of weighted scores: the model's, the victim's, the baseline and chance."""
        chance = np.broadcast_to(self.chance, len(self.victim))
        shares = 1.0 if self.weights is None else np.array(self.weights) / fmean(self.weights)
        return np.array([self.model, self.victim, chance if self.baseline is None else self.baseline, chance]) * shares

    @property
    def gains(self) -> np.ndarray:
        """A `[2, items]` array: the model's scores minus the baseline, and the victim's minus chance."""
        return self.weighted[:2] - self.weighted[2:]


class Totals(NamedTuple):
    """Mean scores summed over rows. Element 0 of each array is for the real items, and the rest for resamples."""

    model: np.ndarray
    floor: np.ndarray
    available: np.ndarray
    """The victim's total minus the total of chance: how much there is to recover."""

    @classmethod
    def of(cls, rows: Sequence[Paired]) -> Totals:
        each = (np.array([_means(row.sample, scores.tobytes()) for scores in row.weighted]) for row in rows)
        model, victim, floor, chance = sum(each, np.zeros((4, 1 + RESAMPLES)))
        return cls(model, floor, victim - chance)


def recovered(rows: Sequence[Paired]) -> float | None:
    """Return sum(model - chance) / sum(victim - chance), unclipped, or None if the victim is no better than chance."""
    gained, available = sum((row.gains.mean(-1) for row in rows), np.zeros(2))
    return _rounded(gained / available) if available > _AT_CHANCE else None


def recovered_interval(rows: Sequence[Paired]) -> Interval | None:
    """Return the 95% paired bootstrap interval of `recovered`, resampling the items."""
    totals = Totals.of(rows)
    return ratio_interval(totals.model - totals.floor, totals.available)


def ratio_interval(gained: np.ndarray, available: np.ndarray) -> Interval | None:
    """Return the 95% interval of `gained / available`, two arrays that are laid out as in `Totals`.

    Returns None if the victim is at chance on the real items, or in too many resamples.
    """
    defined = available[1:] > _AT_CHANCE
    if defined.mean() < 1 - _TAIL or available[0] <= _AT_CHANCE:
        return None
    low, high = np.quantile(gained[1:][defined] / available[1:][defined], [_TAIL, 1 - _TAIL])
    return _rounded(low), _rounded(high)


def may_exceed_zero(gained: np.ndarray, available: np.ndarray) -> bool:
    """Quickly test whether `ratio_interval` may lie above zero. False is certain, but True needs the full test."""
    return bool(np.count_nonzero((gained <= 0) & (available > _AT_CHANCE)) <= _TAIL * RESAMPLES + 2)


def widen_if_zero_width(interval: Interval | None, rows: Sequence[Paired]) -> Interval | None:
    """Widen an interval of zero width, to allow for items that were not sampled. Other intervals are unchanged.

    If all scored items agree, the bootstrap shows no variation, though other items may differ. The fraction of such
    items is bounded as for a count of zero (Clopper and Pearson), within the figure's possible range.
    """
    if interval is None or interval[0] < interval[1]:
        return interval
    unseen = 1 - _TAIL ** (1 / sum({row.sample: len(row.victim) for row in rows}.values()))
    available = sum(row.gains[1].mean() for row in rows)
    reach = unseen * len(rows) / available
    lowest, highest = (
        sum(replace(row, model=[end] * len(row.victim)).gains[0].mean() for row in rows) / available for end in (0, 1)
    )
    return _rounded(max(interval[0] - reach, lowest)), _rounded(min(interval[1] + reach, highest))


def _rounded(share: float) -> float:
    """Round to 12 decimals, so that the order of floating-point sums can't move a value across 0 or 0.5."""
    return round(float(share), 12) + 0.0


@lru_cache(maxsize=8192)
def _means(sample: str, scores: bytes) -> np.ndarray:
    """Return the mean of the float64 `scores`, followed by their mean in each bootstrap resample.

    The result is cached, because a leaderboard asks for it several times. Each takes 32 kB.
    """
    values = np.frombuffer(scores)
    return np.hstack([values.sum(), *(counts @ values for counts in _resamples(sample, len(values)))]) / len(values)


@lru_cache(maxsize=8)
def _resamples(sample: str, n: int) -> list[np.ndarray]:
    """Return how often each bootstrap resample draws each of `n` items, as blocks of shape `[_BLOCK, n]`."""
    generator, offsets = np.random.default_rng(derive_seed(sample)), n * np.arange(_BLOCK)[:, None]
    blocks = (generator.integers(n, size=(_BLOCK, n)) + offsets for _ in range(RESAMPLES // _BLOCK))
    dtype = np.float64 if n <= _MAX_FLOAT_ITEMS else np.uint8
    return [np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(dtype) for drawn in blocks]
