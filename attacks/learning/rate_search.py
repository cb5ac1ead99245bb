"""Finding a learning rate from the weights, or by short trial runs, which are charged to the budget."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import TypeVar

import torch

from bench import Batch, Query, Replica, Stage, Target, train

A = TypeVar("A")

STRIDE = 3.0
MOST_TRIALS = 5


def entry_size(replica: Replica, names: Iterable[str]) -> float:
    """Return the root mean square of these matrices' elements, to which AdamW's learning rate should be proportional.

    Each matrix counts equally, whatever its size. Vectors and zero matrices are skipped. If no matrix is left, the
    result is 1 / sqrt(hidden_size).
    """
    matrices = (name for name in names if len(replica.anatomy.shapes[name]) > 1)
    means = [replica.copy_of([name])[name].square_().mean() for name in matrices]
    squares = torch.stack(means).tolist() if means else []  # The host waits once, and not for each matrix.
    return fmean([square for square in squares if square] or [1 / replica.anatomy.hidden_size]) ** 0.5


def search_rate(target: Target, replica: Replica, stage_at: Callable[[float], Stage[A]], first: float) -> float:
    """Find a learning rate by short trials, moving from `first` while the training loss falls.

    The replica is left as it was. Every trial sees the same batches once, so its late losses are on unseen data.
    """
    stage = stage_at(first)
    answers: dict[tuple[Query, ...], A] = {}
    results: dict[int, float] = {}

    def ask_once(batch: Batch) -> A:
        if batch.queries not in answers:
            answers[batch.queries] = stage.ask(batch)
        return answers[batch.queries]

    def rate(strides: int) -> float:
        return first * STRIDE**strides

    trying = 0
    while trying not in results and len(results) < MOST_TRIALS:
        name = f"{stage.name}, trial at {rate(trying):.1e}"
        trial, losses = replace(stage_at(rate(trying)), name=name, ask=ask_once, epochs=1, trial=True), []
        with replica.trial(stage.weights), suppress(FloatingPointError):
            losses = train(target, replica, trial)
        results[trying] = fmean(losses[len(losses) * 2 // 3 :]) if losses else math.inf
        best = min(results, key=lambda strides: (results[strides], strides))
        trying = best - 1 if best - 1 not in results else best + 1
    return rate(best)
