"""The training loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from bench.api.replica import Replica
from bench.api.target import Step, Target
from bench.errors import BudgetSpent
from bench.models.batch import Batch
from bench.training.optimizers import OptimizerFactory
from bench.training.schedule import Schedule

A = TypeVar("A")

PASS_TOKENS = 1024
"""A larger batch runs in several passes, whose gradients add up to the same step."""


@dataclass(frozen=True)
class Stage(Generic[A]):
    """One named stretch of training."""

    name: str
    batches: Sequence[Batch]
    """One for each step of the first epoch. The budget may end it before the last."""
    ask: Callable[[Batch], A]
    """Queries the target. It is called once for each piece of a batch, however many epochs there are."""
    loss: Callable[[Batch, A], Tensor]
    """The losses of a piece's tokens, given its answer. A step minimises their mean over the batch."""
    weights: Collection[str]
    """The names of the weights to train."""
    optimizer: OptimizerFactory
    schedule: Schedule = field(default_factory=Schedule)
    epochs: int = 1
    share: float = 1.0
    """How much of the budget that is left this stage may spend."""
    clip: float | None = None
    """The largest gradient norm."""
    secured_only: bool = False
    """Of a weight that is secured in part, train that part alone."""
    trial: bool = False
    """The attack will throw these weights away, so they don't go on the record's curve of recovery."""


def train(target: Target, replica: Replica, stage: Stage[A]) -> list[float]:
    """Train the replica until the epochs or the stage's share of the budget end. Returns each step's loss."""
    weights = {
        name: replica.weights[name] for name in dict.fromkeys(map(target.anatomy.canonical.__getitem__, stage.weights))
    }
    if not weights:
        return []
    fixed = {
        name: ~mask.to(replica.device) for name, mask in target.masks.items() if stage.secured_only and name in weights
    }
    public = replica.copy_of(fixed)
    optimizer = stage.optimizer(weights)
    rates = [group["lr"] for group in optimizer.param_groups]
    feed = _Feed(target, stage)
    losses: list[float] = []
    try:
        for weight in weights.values():
            weight.requires_grad_(True)
        for pieces in feed:
            loss = _accumulate(stage, pieces, list(weights.values()))
            if loss is None:
                continue
            if not math.isfinite(loss):
                raise FloatingPointError(f"The loss of the stage {stage.name!r} is {loss} at step {len(losses) + 1}.")
            for name, mask in fixed.items():
                if (gradient := weights[name].grad) is not None:
                    gradient.masked_fill_(mask, 0)
            if stage.clip:
                nn.utils.clip_grad_norm_(weights.values(), stage.clip)
            progress = feed.progress
            factor = stage.schedule.factor(len(losses), (len(losses) + 1) / progress)
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * factor
            optimizer.step()
            optimizer.zero_grad()
            # Weight decay and preconditioners move entries that had no gradient.
            replica.load({name: public[name].where(mask, weights[name]) for name, mask in fixed.items()})
            losses.append(loss)
            step = Step(stage.name, len(losses), loss, rates[0] * factor, progress, not stage.trial)
            target._watcher.step(step, replica)
    except BudgetSpent as spent:
        target._watcher.stopped(str(spent))
    finally:
        for weight in weights.values():
            weight.requires_grad_(False).grad = None
    return losses


def _accumulate(stage: Stage[A], pieces: list[tuple[Batch, A]], weights: list[nn.Parameter]) -> float | None:
    """Leave the gradient of the batch's mean loss on the weights. None if the batch has nothing to learn from."""
    tokens = sum(batch.tokens for batch, _ in pieces)
    total, count = 0.0, 0
    for batch, answer in pieces:
        losses = stage.loss(batch, answer)
        if losses.numel():
            (losses.sum() / tokens).backward()
            total += losses.detach().sum().item()
            count += losses.numel()
    if count not in (0, tokens):
        torch._foreach_mul_([weight.grad for weight in weights if weight.grad is not None], tokens / count)
    return total / count if count else None


class _Feed(Generic[A]):
    """Yields each step's pieces with their answers, and knows how far along the stage is."""

    def __init__(self, target: Target, stage: Stage[A]) -> None:
        self._stage, self._meter, self._generator = stage, target.meter, target.generator
        self._start = (self._meter.flops, self._meter.query_tokens)
        self._allowed = (self._meter.flops_left * stage.share, self._meter.tokens_left * stage.share)
        self._stopped = target._watcher.stopped
        self._epochs_done = 0.0

    @property
    def progress(self) -> float:
        """By the data or by the FLOPs, whichever will run out first."""
        return min(max(self._epochs_done / self._stage.epochs, self._flops_used), 1.0)

    @property
    def _flops_used(self) -> float:
        return (self._meter.flops - self._start[0]) / max(self._allowed[0], 1)

    def __iter__(self) -> Iterator[list[tuple[Batch, A]]]:
        stage = self._stage
        asked: list[list[tuple[Batch, A]]] = []
        asking = 0.0
        for number, batch in enumerate(stage.batches, 1):
            before = self._flops_used
            # Where queries are dear and can be reused, half of the FLOPs are kept for learning from them.
            if before >= 1 or (stage.epochs > 1 and asking >= 0.5):
                self._stopped("--flops")
                break
            if self._epochs_done >= 1:
                self._stopped("--query-tokens")
                break
            try:
                with torch.no_grad():
                    pieces = [(piece, stage.ask(piece)) for piece in batch.split(PASS_TOKENS)]
            except BudgetSpent as spent:
                self._stopped(str(spent))
                break
            asking += self._flops_used - before
            tokens_used = (self._meter.query_tokens - self._start[1]) / max(self._allowed[1], 1)
            self._epochs_done = max(number / len(stage.batches), tokens_used)
            if stage.epochs > 1:
                asked.append(pieces)
            yield pieces
        for epoch in range(1, stage.epochs):
            for number, index in enumerate(torch.randperm(len(asked), generator=self._generator).tolist(), 1):
                if self._flops_used >= 1:
                    self._stopped("--flops")
                    return
                self._epochs_done = epoch + number / len(asked)
                yield asked[index]
