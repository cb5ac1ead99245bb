"""Testing whether a mean over answer tokens is clearly above or below zero, when the tokens come in samples."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

CONFIDENCE = 0.999
"""The one-sided confidence level. It is strict because the test is repeated each time the samples are doubled."""


class Margin(NamedTuple):
    """A mean, its standard error, and whether its sign is certain."""

    mean: float
    error: float | None
    """The mean's standard error over samples. One sample gives none."""
    clear: bool


def margin_of(sums: NDArray[np.float64], tokens: NDArray[np.int64]) -> Margin:
    """Test the mean's sign, given each sample's sum and its number of tokens.

    A few long samples among short ones count as few (Kish's effective sample size).
    """
    mean, effective = float(sums.sum() / tokens.sum()), float(tokens.sum() ** 2 / (tokens**2).sum())
    if effective <= 1:
        return Margin(mean, None, False)
    error = float(np.linalg.norm(sums - mean * tokens) / tokens.sum() * np.sqrt(effective / (effective - 1)))
    return Margin(mean, error, bool(abs(mean) > stdtrit(effective - 1, CONFIDENCE) * error))
