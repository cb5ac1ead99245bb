"""95% intervals with no resampling, so that a record's figures work out the same on every machine."""

from collections.abc import Sequence

import numpy as np
from scipy import optimize, stats


def of_rate(hits: Sequence[float]) -> tuple[float, float]:
    """Return Wilson's interval for a success rate."""
    low, high = stats.binomtest(round(sum(hits)), len(hits)).proportion_ci(method="wilson")
    return float(low), float(high)


def of_mean(values: np.ndarray, lowest: float = -np.inf, highest: float = np.inf) -> tuple[float, float]:
    """Return Student's interval for a mean, clipped to the values that the mean can take.

    Bounded values that are all alike have no spread, yet a share of those that weren't drawn may lie at either bound.
    """
    mean, reach = values.mean(), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    if np.ptp(values) == 0 and np.isfinite([lowest, highest]).all():
        unseen = 1 - 0.025 ** (1 / len(values))
        return float(mean + unseen * (lowest - mean)), float(mean + unseen * (highest - mean))
    return float(max(mean - reach, lowest)), float(min(mean + reach, highest))


def of_auc(positives: np.ndarray, negatives: np.ndarray) -> tuple[float, float]:
    """Return an interval for an AUC that spans both DeLong's and Newcombe's.

    DeLong's fits any scores, but shrinks to nothing near 0 and 1.
    """
    places = [
        (np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")) / (2 * len(others))
        for own, others in [(positives, np.sort(negatives)), (negatives, np.sort(positives))]
    ]
    auc, reach = places[0].mean(), stats.norm.ppf(0.975) * np.hypot(*map(stats.sem, places))
    sizes = len(positives), len(negatives)
    low, high = _least_auc(auc, *sizes), 1 - _least_auc(1 - auc, *sizes)
    return float(max(min(auc - reach, low), 0)), float(min(max(auc + reach, high), 1))


def _least_auc(seen: float, m: int, n: int) -> float:
    """Return the lower end of Newcombe's interval (2006, method 5), which is built as Wilson's is."""

    def excess(auc: float) -> float:
        variance = auc * (1 - auc) * (1 + ((m + n) / 2 - 1) * ((1 - auc) / (2 - auc) + auc / (1 + auc))) / (m * n)
        return seen - auc - stats.norm.ppf(0.975) * np.sqrt(variance)

    return optimize.brentq(excess, 0, min(seen, 1 - 1e-12), xtol=1e-14) if seen > 0 else 0.0
