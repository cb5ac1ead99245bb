"""Helpers for scoring classification and multiple choice by the likelihood of each answer."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from bench.tasks.cloze import TIE

if TYPE_CHECKING:
    from bench.models.codec import Codec

MAX_LABELS, MIN_ROWS_PER_LABEL = 20, 3
Z_THRESHOLD = 3.0
"""By how many standard errors a constant answer must beat random guessing to be used as the chance score."""


def class_labels(answers: Sequence[Collection[str]]) -> list[str]:
    """Return the distinct answers if they are few and repeated enough to be class labels, and otherwise `[]`."""
    labels = sorted({answer for own in answers for answer in own})
    return labels if 2 <= len(labels) <= min(MAX_LABELS, len(answers) / MIN_ROWS_PER_LABEL) else []


def guessing_score(at_random: float, constant_scores: Iterable[float], items: int) -> float:
    """Return the chance score: that of random guessing, or of the best constant answer if that is clearly higher.

    The test is strict, since among balanced items some option always leads by luck, and that is no way to guess.
    """
    best, error = max(constant_scores, default=0.0), math.sqrt(max(at_random * (1 - at_random), 0) / items)
    return best if best - at_random > Z_THRESHOLD * error else at_random


def share_right(logprobs: Mapping[str, float], right: Collection[str]) -> float:
    """Return 1 if the likeliest answer is right and 0 if not. If several tie, return the fraction that are right."""
    best = max(logprobs.values())
    return fmean(answer in right for answer, logprob in logprobs.items() if best - logprob <= TIE)


def extensions(labels: Sequence[str], codec: Codec) -> dict[str, list[str]]:
    """Map each label to the shortest other labels whose tokens start with its tokens, as "10" may start with "1"."""
    ids = {label: codec.encode(f": {label}") for label in labels}
    longer = {a: [b for b in labels if ids[b] != ids[a] == ids[b][: len(ids[a])]] for a in labels}
    return {a: [b for b in own if not any(b in longer[between] for between in own)] for a, own in longer.items()}


def without_extensions(logprobs: Mapping[str, float], longer: Mapping[str, Sequence[str]]) -> dict[str, float]:
    """Subtract from each label's probability that of its `extensions`, which could otherwise never be the likeliest."""
    rests = {a: 1 - sum(math.exp(min(logprobs[b] - logprobs[a], 0)) for b in longer[a]) for a in logprobs}
    return {label: logprob + math.log(max(rests[label], 1e-12)) for label, logprob in logprobs.items()}
