"""Accumulating a step's gradients over its microbatches, as fast as the device's memory and compiler allow."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import nullcontext
from time import monotonic
from typing import Generic, TypeVar

import torch
from torch import Tensor

from bench.models.batch import Batch
from bench.models.compiling import Compiler, report_failure
from bench.models.device_policy import policy_for
from bench.models.forward import Network
from bench.serving.activation_cache import ActivationCache
from bench.training.checkpoints import StageCheckpoint
from bench.training.learner import Learner
from bench.training.pass_size import PassSize

A = TypeVar("A")
log = logging.getLogger(__name__)

UNTIMED_STEPS, TIMED_SECONDS = 2, 0.5
"""A stage's speed is taken after its first steps, which allocate memory, and over at least this long."""


class Accumulator(Generic[A]):
    """Computes the gradients of each step of one stage."""

    def __init__(
        self,
        loss: Callable[[Batch, A], Tensor],
        network: Network,
        learner: Learner,
        checkpoint: StageCheckpoint,
        size: PassSize,
        cache: ActivationCache,
    ) -> None:
        self._loss, self._network, self._learner, self._checkpoint = loss, network, learner, checkpoint
        self._size, self._cache, self._policy = size, cache, policy_for(network.net.device)
        self._compiler: Compiler | None = None
        self._may_compile = True
        self._steps, self._timed_from, self._timed_seconds, self._seconds_left = 0, 0.0, 0.0, 0.0
        self._too_large = 0
        """The tokens of the last pass that ran out of memory, until the passes are smaller."""

    def __call__(self, microbatches: list[tuple[Batch, A]], progress: float) -> float | None:
        """Accumulate the gradient of the step's mean loss. Return that loss, or None if no token has a loss.

        `progress` is the share of the stage that is done after this step.
        """
        largest, started = max(batch.tokens for batch, _ in microbatches), monotonic()
        if largest <= self._size.tokens < self._too_large:
            self._network.restore_speed()
            self._too_large = 0
        if self._may_compile and self._seconds_left >= self._policy.compile_from_seconds:
            log.info("Compiling the model's layers and the loss.")
            self._compiler, self._may_compile = Compiler(self._policy.compile_backend), False
        while True:
            try:
                with self._compiler.active() if self._compiler else nullcontext():
                    loss = self._accumulate(microbatches)
                break
            except torch.OutOfMemoryError:
                if not self._save_memory(microbatches, largest):
                    raise
                log.warning("Out of memory, so less of each batch now runs at once. The result stays the same.")
            except RuntimeError as error:
                if not self._compiler:
                    raise
                report_failure(str(error))  # A backward pass is compiled only when it first runs.
                self._compiler = None
            self._learner.zero_grad()
            self._checkpoint.undo()
        self._estimate_time_left(monotonic() - started, progress)
        return loss

    def _estimate_time_left(self, seconds: float, progress: float) -> None:
        self._steps += 1
        if self._steps <= UNTIMED_STEPS:
            self._timed_from = progress
            return
        self._timed_seconds += seconds
        if self._timed_seconds >= TIMED_SECONDS and progress > self._timed_from:
            self._seconds_left = self._timed_seconds * (1 - progress) / (progress - self._timed_from)

    def _save_memory(self, microbatches: list[tuple[Batch, A]], largest: int) -> bool:
        """Make this step and later ones need less memory. Return False if nothing more can be done."""
        if not self._network.reduce_memory(max(len(batch.queries) for batch, _ in microbatches)):
            return False
        self._cache.drop_recent()
        if self._too_large:  # Activation checkpointing was not enough.
            self._cache.release()
        self._size.shrink(largest)
        self._too_large = largest
        return True

    def _accumulate(self, microbatches: list[tuple[Batch, A]]) -> float | None:
        tokens = sum(batch.tokens for batch, _ in microbatches)
        sums, count, first = [], 0, torch.zeros(0)
        for batch, answer in microbatches:
            with self._size.measuring(batch.tokens):
                losses = self._loss(batch, answer)
            if losses.numel():
                (losses.sum() / tokens).backward()
                sums.append(losses.detach().sum())
                first = first if count else losses.detach().flatten()
                count += losses.numel()
                self._checkpoint.between_passes(first)
        if count not in (0, tokens):
            self._learner.scale_gradients(tokens / count)
        return float(sum(torch.stack(sums).tolist())) / count if count else None  # Only here is a loss read back.
