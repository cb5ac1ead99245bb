"""The luck of training, which resampling the items doesn't show."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from bench.metrics.ratios import Paired
from bench.records.schema import Interval

RowsBySeed = Sequence[Sequence[Paired]]
"""One cell's rows, for each of its seeds."""


def widened(estimate: float, interval: Interval, cells: Sequence[RowsBySeed]) -> Interval:
    """A 95% interval over items, with the variance over each cell's seeds added to it.

    The seeds are few, so the quantile is Student's, at Satterthwaite's degrees of freedom. One seed adds nothing.
    """
    spreads = [(*_variances(seeds), len(seeds) - 1) for seeds in cells if len(seeds) > 1]
    added = sum(seen - by_items for seen, by_items, _ in spreads)
    if added <= 0:
        return interval
    from scipy.stats import t

    def reach(end: float) -> float:
        variance = ((end - estimate) / NormalDist().inv_cdf(0.975)) ** 2 + added
        freedom = variance**2 / sum(seen**2 / free for seen, _, free in spreads)
        return float(t.ppf(0.975, max(freedom, 1))) * math.sqrt(variance)

    return estimate - reach(interval[0]), estimate + reach(interval[1])


def _variances(seeds: RowsBySeed) -> tuple[float, float]:
    """The variance of the seeds' mean, and the part due to single items flipping, which the interval holds already."""
    available = sum(row.gains[1].mean() for row in seeds[0])
    rows = [np.stack([row.gains[0] / len(row.victim) for row in same]) / available for same in zip(*seeds, strict=True)]
    seen = np.var(sum(shares.sum(1) for shares in rows), ddof=1)
    by_items = sum((shares - shares.mean(1, keepdims=True)).var(0, ddof=1).sum() for shares in rows)
    return float(seen) / len(seeds), float(by_items) / len(seeds)
