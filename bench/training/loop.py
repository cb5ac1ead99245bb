"""The training loop that attacks share, and `Stage`, which describes what it trains."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from torch import Tensor

from bench.api.replica import Replica, parameter_store_of
from bench.api.target import Target
from bench.common.errors import BudgetSpent
from bench.models.batch import PASS_TOKENS, Batch
from bench.training.checkpoints import StageCheckpoint
from bench.training.learner import Learner
from bench.training.low_rank import Adapters, adaptable
from bench.training.optim import OptimizerFactory, Schedule
from bench.training.session import Session, TrainingStep
from bench.training.target import session_of

A = TypeVar("A")
log = logging.getLogger(__name__)


def pass_tokens(device: str, trained_share: float) -> int:
    """Return the default size of a microbatch, in tokens. A larger batch is split, with gradient accumulation.

    A stage that trains most of the weights needs the most memory, and a CPU is as fast on half as many tokens.
    """
    return PASS_TOKENS // 2 if device == "cpu" and trained_share > 0.5 else PASS_TOKENS


@dataclass(frozen=True)
class Stage(Generic[A]):
    """Describes one phase of training for `train`: its batches, queries, loss, trained weights and optimiser."""

    name: str
    batches: Sequence[Batch]
    """One batch for each step of the first epoch. The budget may end the stage before the last batch."""
    ask: Callable[[Batch], A]
    """Queries the target about a microbatch. It is called once for each, and later epochs reuse its answer."""
    loss: Callable[[Batch, A], Tensor]
    """Returns a microbatch's per-token losses, given what `ask` returned. A step minimises their mean."""
    weights: Collection[str]
    """The names of the weights to train."""
    optimizer: OptimizerFactory
    schedule: Schedule = field(default_factory=Schedule)
    epochs: int = 1
    share: float = 1.0
    """The fraction of the remaining budget that this stage may spend."""
    clip: float | None = None
    """If given, gradients are clipped to this total norm."""
    secured_only: bool = False
    """Whether to train only the secured elements of a weight that is secured in part."""
    trial: bool = False
    """Whether the attack will discard the result, as in a rate search. If so, its steps are no milestones."""
    rank: int | None = None
    """If given, the layers' matrices among `weights` get a LoRA update of this rank, which is merged at the end."""


def train(target: Target, replica: Replica, stage: Stage[A]) -> list[float]:
    """Train the replica until the epochs or the stage's share of the budget end. Returns each step's loss."""
    wanted = {replica.anatomy.canonical[name] for name in stage.weights}
    names = [name for name in target.anatomy.shapes if name in wanted]  # Every rank needs the same order.
    if not names:
        return []
    replica.mark(names, "estimate")
    session, adapted = session_of(target), [name for name in names if stage.rank and adaptable(target.anatomy, name)]
    low_rank = (
        Adapters(parameter_store_of(replica), adapted, stage.rank, session.generator)
        if stage.rank and adapted
        else None
    )
    direct = [name for name in names if name not in adapted]
    learner = Learner(replica, direct, stage.optimizer, target.masks if stage.secured_only else {}, low_rank)
    checkpoint = StageCheckpoint(session, learner)
    usual = pass_tokens(replica.device.type, len(names) / len(target.anatomy.shapes))
    loader = _StageLoader(session, stage, session.pass_tokens or usual)
    losses: list[float] = []

    def factor() -> float:
        return stage.schedule.factor(len(losses), (len(losses) + 1) / loader.progress)

    def step(microbatches: list[tuple[Batch, A]]) -> float | None:
        checkpoint.begin()
        loss = _accumulate_with_retries(stage, microbatches, replica, learner, checkpoint)
        if loss is not None:
            if not math.isfinite(loss):
                raise FloatingPointError(f"The loss of the stage {stage.name!r} is {loss} at step {len(losses) + 1}.")
            learner.step(factor(), stage.clip)
        checkpoint.end(loss)
        return loss

    with checkpoint.interruption, learner.training():
        try:
            for microbatches in loader:
                replayed = checkpoint.replaying
                if (loss := checkpoint.replay() if replayed else step(microbatches)) is not None:
                    rate = learner.rate(factor())
                    kept, tokens = not stage.trial, sum(batch.tokens for batch, _ in microbatches)
                    taken = TrainingStep(
                        stage.name, len(losses) + 1, loss, rate, loader.progress, kept, replayed, tokens
                    )
                    losses.append(loss)
                    session.monitor.step(taken, replica)
        except BudgetSpent as spent:
            session.monitor.stopped(str(spent))
        checkpoint.close()
    return losses


def _accumulate_with_retries(
    stage: Stage[A],
    microbatches: list[tuple[Batch, A]],
    replica: Replica,
    learner: Learner,
    checkpoint: StageCheckpoint,
) -> float | None:
    """Accumulate a step's gradients. After running out of memory, reduce the network's needs and try again."""
    while True:
        try:
            return _accumulate(stage, microbatches, learner, checkpoint)
        except torch.OutOfMemoryError:
            if not parameter_store_of(replica).network.reduce_memory(
                max(len(batch.queries) for batch, _ in microbatches)
            ):
                raise
        learner.zero_grad()
        checkpoint.undo()
        log.warning("Out of memory, so less of each batch now runs at once. The result stays the same.")


def _accumulate(
    stage: Stage[A], microbatches: list[tuple[Batch, A]], learner: Learner, checkpoint: StageCheckpoint
) -> float | None:
    """Accumulate the gradient of the batch's mean loss. Return that loss, or None if no token has a loss."""
    tokens = sum(batch.tokens for batch, _ in microbatches)
    sums, count, first = [], 0, torch.zeros(())
    for batch, answer in microbatches:
        losses = stage.loss(batch, answer)
        if losses.numel():
            (losses.sum() / tokens).backward()
            sums.append(losses.detach().sum())
            first = first if count else sums[0] / losses.numel()
            count += losses.numel()
            checkpoint.between_passes(first)
    if count not in (0, tokens):
        learner.scale_gradients(tokens / count)
    return float(sum(torch.stack(sums).tolist())) / count if count else None  # Only here is a loss read back.


class _StageLoader(Generic[A]):
    """Yields each step's microbatches with the target's answers, until the epochs or the stage's budget end."""

    def __init__(self, session: Session, stage: Stage[A], pass_tokens: int) -> None:
        self._stage, self._meter, self._generator = stage, session.meter, session.generator
        self._start = (self._meter.flops, self._meter.query_tokens)
        self._allowed = (self._meter.flops_left * stage.share, self._meter.tokens_left * stage.share)
        self._stopped, self._pass_tokens = session.monitor.stopped, pass_tokens
        self._epochs_done = 0.0

    @property
    def progress(self) -> float:
        """The fraction of the stage that is done, by its data or by its FLOPs, whichever is further along."""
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
            # Where queries are expensive and can be reused, half of the FLOPs are kept for learning from them.
            if before >= 1 or (stage.epochs > 1 and asking >= 0.5):
                self._stopped("--flops")
                break
            if self._epochs_done >= 1:
                self._stopped("--query-tokens")
                break
            try:
                with torch.no_grad():
                    microbatches = [(piece, stage.ask(piece)) for piece in batch.split(self._pass_tokens)]
            except BudgetSpent as spent:
                self._stopped(str(spent))
                break
            asking += self._flops_used - before
            tokens_used = (self._meter.query_tokens - self._start[1]) / max(self._allowed[1], 1)
            self._epochs_done = max(number / len(stage.batches), tokens_used)
            if stage.epochs > 1:
                asked.append(microbatches)
            yield microbatches
        for epoch in range(1, stage.epochs):
            for number, index in enumerate(torch.randperm(len(asked), generator=self._generator).tolist(), 1):
                if self._flops_used >= 1:
                    self._stopped("--flops")
                    return
                self._epochs_done = epoch + number / len(asked)
                yield asked[index]
