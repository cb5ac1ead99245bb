"""95% intervals in closed form, so that a record's figures work out the same on every machine."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

Interval = tuple[float, float]


def of_rate(hits: Sequence[float]) -> Interval:
    """Wilson's."""
    low, high = stats.binomtest(round(sum(hits)), len(hits)).proportion_ci(method="wilson")
    return float(low), float(high)


def of_mean(values: np.ndarray, lowest: float = -np.inf, highest: float = np.inf) -> Interval:
    """Student's, cut to what the mean can be."""
    reach = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return float(max(values.mean() - reach, lowest)), float(min(values.mean() + reach, highest))


def of_auc(positives: np.ndarray, negatives: np.ndarray) -> Interval:
    """DeLong's, from each score's place among those of the other side."""
    places = [
        (np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")) / (2 * len(others))
        for own, others in [(positives, np.sort(negatives)), (negatives, np.sort(positives))]
    ]
    auc, reach = places[0].mean(), stats.norm.ppf(0.975) * np.hypot(*map(stats.sem, places))
    return float(max(auc - reach, 0)), float(min(auc + reach, 1))
