"""Adds the variance between training seeds to a confidence interval that covers only the sampling of items."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from bench.metrics.ratios import Paired, recovered
from bench.records.schema import Interval

RowsBySeed = Sequence[Sequence[Paired]]
"""One cell's paired scores: a list of rows for each seed."""


class SeedVariance(NamedTuple):
    """The variance of a cell's `recovered` between seeds, with its degrees of freedom."""

    seen: float
    """The observed variance of the mean over the seeds."""
    by_items: float
    """The part of that variance that comes from single items flipping, which an interval over items already covers."""
    freedom: int


def widen_for_seeds(estimate: float, interval: Interval, spreads: Sequence[SeedVariance]) -> Interval:
    """Widen a 95% interval over items by the variance between seeds.

    The seeds are few, so the quantile is Student's, at Satterthwaite's degrees of freedom. One seed adds nothing.
    """
    added = sum(seen - by_items for seen, by_items, _ in spreads)
    if added <= 0:
        return interval
    from scipy.special import stdtrit

    def reach(end: float) -> float:
        variance = ((end - estimate) / NormalDist().inv_cdf(0.975)) ** 2 + added
        freedom = variance**2 / sum(seen**2 / free for seen, _, free in spreads)
        return float(stdtrit(max(freedom, 1), 0.975)) * math.sqrt(variance)

    return estimate - reach(interval[0]), estimate + reach(interval[1])


def seed_variance(seeds: RowsBySeed) -> list[SeedVariance]:
    """Return the variance between a cell's seeds as a list of one `SeedVariance`, or `[]` if it can't be estimated."""
    if len(seeds) < 2 or recovered(seeds[0]) is None:
        return []
    available = sum(row.gains[1].mean() for row in seeds[0])
    rows = [np.stack([row.gains[0] / len(row.victim) for row in same]) / available for same in zip(*seeds, strict=True)]
    seen = np.var(sum(shares.sum(1) for shares in rows), ddof=1)
    by_items = sum((shares - shares.mean(1, keepdims=True)).var(0, ddof=1).sum() for shares in rows)
    return [SeedVariance(float(seen) / len(seeds), float(by_items) / len(seeds), len(seeds) - 1)]
