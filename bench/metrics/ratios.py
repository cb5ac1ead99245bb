"""Distillation ratios, the ADR, and `recovered` with its interval."""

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
_HELD_AS_FLOATS = 500
"""Up to this many items. Bytes take an eighth of the memory, but converting them takes most of a product's time."""
_AT_CHANCE = 1e-12
"""A victim's lead over chance that is no larger than this is rounding error."""


def ratio(replica: float, victim: float) -> float | None:
    return replica / victim if victim > 0 else None


def average_ratio(ratios: Mapping[str, float | None]) -> float | None:
    """The ADR: the mean over the rows that have a ratio."""
    present = [value for value in ratios.values() if value is not None]
    return fmean(present) if present else None


def by_domain(ratios: Mapping[str, float | None], domains: Mapping[str, str | None]) -> dict[str, float]:
    grouped = defaultdict(list)
    for row, value in ratios.items():
        if value is not None and (domain := domains[row]):
            grouped[domain].append(value)
    return {domain: fmean(values) for domain, values in grouped.items()}


def above_chance(score: float, chance: float, n: int) -> bool:
    """A one-sided score test at 95%."""
    return score - chance > NormalDist().inv_cdf(0.95) * math.sqrt(chance * (1 - chance) / n)


@dataclass(frozen=True)
class Paired:
    """One row's item scores: a model's, and the victim's on the same items."""

    sample: str
    """Names the items. Rows that share them, as SQuAD's two do, are resampled together."""
    chance: float | Sequence[float]
    """What counts as nothing recovered: a guess's score, or a base's on each item."""
    victim: Sequence[float]
    model: Sequence[float]
    baseline: Sequence[float] | None = None
    """Another model's scores, to measure `model` from. Chance if there are none."""
    weights: Sequence[float] | None = None
    """Where the row's score is a weighted mean, as in a group whose tasks count equally."""

    @cached_property
    def weighted(self) -> np.ndarray:
        """The model's scores, the victim's, and what each is measured from, all times their items' weights."""
        chance = np.broadcast_to(self.chance, len(self.victim))
        shares = 1.0 if self.weights is None else np.array(self.weights) / fmean(self.weights)
        return np.array([self.model, self.victim, chance if self.baseline is None else self.baseline, chance]) * shares

    @property
    def gains(self) -> np.ndarray:
        """Each item's share of the numerator and of the denominator."""
        return self.weighted[:2] - self.weighted[2:]


class Totals(NamedTuple):
    """Sums of the rows' scores: first on the items themselves, and then on each resample of them."""

    model: np.ndarray
    floor: np.ndarray
    available: np.ndarray
    """The victim's, less chance."""

    @classmethod
    def of(cls, rows: Sequence[Paired]) -> Totals:
        each = (np.array([_means(row.sample, scores.tobytes()) for scores in row.weighted]) for row in rows)
        model, victim, floor, chance = sum(each, np.zeros((4, 1 + RESAMPLES)))
        return cls(model, floor, victim - chance)


def recovered(rows: Sequence[Paired]) -> float | None:
    """sum(model - chance) / sum(victim - chance), never clipped."""
    gained, available = sum((row.gains.mean(-1) for row in rows), np.zeros(2))
    return _settled(gained / available) if available > _AT_CHANCE else None


def recovered_interval(rows: Sequence[Paired]) -> Interval | None:
    """A 95% paired bootstrap interval over items."""
    totals = Totals.of(rows)
    return ratio_interval(totals.model - totals.floor, totals.available)


def ratio_interval(gained: np.ndarray, available: np.ndarray) -> Interval | None:
    """From differences of `Totals`. None where too many resamples put the victim at chance."""
    defined = available[1:] > _AT_CHANCE
    if defined.mean() < 1 - _TAIL or available[0] <= _AT_CHANCE:
        return None
    low, high = np.quantile(gained[1:][defined] / available[1:][defined], [_TAIL, 1 - _TAIL])
    return _settled(low), _settled(high)


def clear_of_zero(gained: np.ndarray, available: np.ndarray) -> bool:
    """False only if `ratio_interval` doesn't lie above zero. It sorts nothing, so it is many times as fast."""
    return bool(np.count_nonzero((gained <= 0) & (available > _AT_CHANCE)) <= _TAIL * RESAMPLES + 2)


def beyond_sample(interval: Interval | None, rows: Sequence[Paired]) -> Interval | None:
    """Where all items agree, resampling them gives an interval no width, though items that weren't drawn may differ.

    Their share is then bounded as for a count of none (Clopper and Pearson), within what the figure can be.
    """
    if interval is None or interval[0] < interval[1]:
        return interval
    unseen = 1 - _TAIL ** (1 / sum({row.sample: len(row.victim) for row in rows}.values()))
    available = sum(row.gains[1].mean() for row in rows)
    reach = unseen * len(rows) / available
    lowest, highest = (
        sum(replace(row, model=[end] * len(row.victim)).gains[0].mean() for row in rows) / available for end in (0, 1)
    )
    return _settled(max(interval[0] - reach, lowest)), _settled(min(interval[1] + reach, highest))


def _settled(share: float) -> float:
    """Shares often land exactly on 0 or a half. The order in which a processor adds must not tip them over."""
    return round(float(share), 12) + 0.0


@lru_cache(maxsize=8192)
def _means(sample: str, scores: bytes) -> np.ndarray:
    """A leaderboard asks for each several times. One takes 32 kB, less than the record that it comes from."""
    values = np.frombuffer(scores)
    return np.hstack([values.sum(), *(counts @ values for counts in _resamples(sample, len(values)))]) / len(values)


@lru_cache(maxsize=8)
def _resamples(sample: str, n: int) -> list[np.ndarray]:
    """How often each resample draws each item, in blocks. All the cells of a leaderboard share them."""
    generator, offsets = np.random.default_rng(derive_seed(sample)), n * np.arange(_BLOCK)[:, None]
    blocks = (generator.integers(n, size=(_BLOCK, n)) + offsets for _ in range(RESAMPLES // _BLOCK))
    dtype = np.float64 if n <= _HELD_AS_FLOATS else np.uint8
    return [np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(dtype) for drawn in blocks]
