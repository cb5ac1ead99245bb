"""Whether a mean over answer tokens is clearly above or below zero, when the tokens come a sample at a time."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

CONFIDENCE = 0.999
"""One-sided. It is strict because the question is asked again each time that the samples are doubled."""


class Margin(NamedTuple):
    mean: float
    error: float | None
    """The mean's standard error over samples. One sample gives none."""
    clear: bool


def margin_of(sums: NDArray[np.float64], tokens: NDArray[np.int64]) -> Margin:
    """From each sample's sum over its tokens. A few long samples among short ones count as few (Kish's sample size)."""
    mean, effective = float(sums.sum() / tokens.sum()), float(tokens.sum() ** 2 / (tokens**2).sum())
    if effective <= 1:
        return Margin(mean, None, False)
    error = float(np.linalg.norm(sums - mean * tokens) / tokens.sum() * np.sqrt(effective / (effective - 1)))
    return Margin(mean, error, bool(abs(mean) > stdtrit(effective - 1, CONFIDENCE) * error))
