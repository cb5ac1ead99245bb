"""The state of a running attack that the training loop needs and the attack must not reach."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from bench.api.budget import Meter, restore_spending, spending
from bench.api.replica import Replica
from bench.common.errors import BudgetSpent
from bench.serving.oracle import Oracle
from bench.training.checkpoint_store import CheckpointStore
from bench.training.reference_card import ReferenceCard


@dataclass(frozen=True)
class TrainingStep:
    """What the training loop reports to its callback after each optimiser step."""

    stage: str
    number: int
    loss: float
    rate: float
    progress: float
    """The share of the stage that is done."""
    kept: bool
    """False in a learning-rate trial, whose weights the attack means to throw away."""
    replayed: bool = False
    """True if it was replayed from a checkpoint, so that its speed says nothing of the time left."""
    tokens: int = 0
    """The number of tokens in the step's batch."""
    imposed_rank: int | None = None
    """The rank of the updates, if the stage asked for whole ones and some of those don't fit the reference card."""


class TrainingCallback(Protocol):
    """Is told of each step, of the budget flag that ended a stage, and of each replica offered for scoring."""

    def step(self, step: TrainingStep, replica: Replica) -> None: ...

    def stopped(self, flag: str) -> None: ...

    def offer(self, replica: Replica, label: str) -> None: ...


@dataclass(frozen=True)
class Session:
    """The meter, oracle, generator, monitor and checkpoints of one running attack."""

    meter: Meter
    oracle: Oracle
    generator: torch.Generator
    device: torch.device
    monitor: TrainingCallback
    checkpoints: CheckpointStore
    pass_tokens: int | None
    reference: ReferenceCard = field(default_factory=ReferenceCard)

    def state(self) -> dict[str, Any]:
        """Return what a training step can change besides the weights, as JSON values."""
        drawn = {name: generator.get_state().numpy().tobytes().hex() for name, generator in self._generators().items()}
        return {**spending(self.meter), "asked": self.oracle.asked, **drawn}

    def restore(self, changed: Mapping[str, Any]) -> None:
        """Set the fields of `state()` that are given, and keep the others."""
        state = {**self.state(), **changed}
        restore_spending(self.meter, state)
        self.oracle.asked = state["asked"]
        for name, generator in self._generators().items():
            generator.set_state(torch.frombuffer(bytearray.fromhex(state[name]), dtype=torch.uint8))

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Refund all that the block spent if the budget ends inside it, since its work is then thrown away.

        What an attack spends would otherwise depend on how many of a batch's passes were done by then.
        """
        before = spending(self.meter)
        self.oracle.end_round()
        asked = self.oracle.asked
        try:
            yield
        except BudgetSpent:
            restore_spending(self.meter, before)
            self.oracle.asked = asked + 1
            raise

    def _generators(self) -> dict[str, torch.Generator]:
        on_device = {"cuda": torch.cuda.default_generators[self.device.index]} if self.device.type == "cuda" else {}
        return {"own": self.generator, "global": torch.default_generator, **on_device}
