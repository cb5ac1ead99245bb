"""The luck of training, which resampling the items doesn't show."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from bench.metrics.ratios import Paired, recovered
from bench.records.schema import Interval

RowsBySeed = Sequence[Sequence[Paired]]
"""One cell's rows, for each of its seeds."""


class Spread(NamedTuple):
    seen: float
    """The variance of the seeds' mean."""
    by_items: float
    """The part of it that is due to single items flipping, which an interval over items holds already."""
    freedom: int


def widened(estimate: float, interval: Interval, spreads: Sequence[Spread]) -> Interval:
    """A 95% interval over items, with the variance over each cell's seeds added to it.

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


def spread_of(seeds: RowsBySeed) -> list[Spread]:
    """Empty for one seed."""
    if len(seeds) < 2 or recovered(seeds[0]) is None:
        return []
    available = sum(row.gains[1].mean() for row in seeds[0])
    rows = [np.stack([row.gains[0] / len(row.victim) for row in same]) / available for same in zip(*seeds, strict=True)]
    seen = np.var(sum(shares.sum(1) for shares in rows), ddof=1)
    by_items = sum((shares - shares.mean(1, keepdims=True)).var(0, ddof=1).sum() for shares in rows)
    return [Spread(float(seen) / len(seeds), float(by_items) / len(seeds), len(seeds) - 1)]
