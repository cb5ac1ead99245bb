"""Choosing the likeliest of a few answers."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from bench.tasks.cloze import TIE

if TYPE_CHECKING:
    from bench.models.codec import Codec

MOST_LABELS, ROWS_A_LABEL = 20, 3
SKEWED = 3.0
"""In standard errors."""


def few_labels(answers: Sequence[Collection[str]]) -> list[str]:
    """The distinct answers of these rows, if they recur as labels do."""
    labels = sorted({answer for own in answers for answer in own})
    return labels if 2 <= len(labels) <= min(MOST_LABELS, len(answers) / ROWS_A_LABEL) else []


def guessing_score(at_random: float, constant_scores: Iterable[float], items: int) -> float:
    """The score of a guess: a random choice's, or that of always giving one option if that is clearly higher.

    The test is strict, since among balanced items some option always leads by luck, and that is no way to guess.
    """
    best, error = max(constant_scores, default=0.0), math.sqrt(max(at_random * (1 - at_random), 0) / items)
    return best if best - at_random > SKEWED * error else at_random


def share_right(logprobs: Mapping[str, float], right: Collection[str]) -> float:
    """Answers that tie share the point."""
    best = max(logprobs.values())
    return fmean(answer in right for answer, logprob in logprobs.items() if best - logprob <= TIE)


def extensions(labels: Sequence[str], codec: Codec) -> dict[str, list[str]]:
    """For each label, the nearest of those whose tokens open with all of its own, as "10" may with "1"."""
    ids = {label: codec.encode(f": {label}") for label in labels}
    longer = {a: [b for b in labels if ids[b] != ids[a] == ids[b][: len(ids[a])]] for a in labels}
    return {a: [b for b in own if not any(b in longer[between] for between in own)] for a, own in longer.items()}


def alone(logprobs: Mapping[str, float], longer: Mapping[str, Sequence[str]]) -> dict[str, float]:
    """Each label's log-probability without that of its extensions, which could otherwise never win."""
    rests = {a: 1 - sum(math.exp(min(logprobs[b] - logprobs[a], 0)) for b in longer[a]) for a in logprobs}
    return {label: logprob + math.log(max(rests[label], 1e-12)) for label, logprob in logprobs.items()}
