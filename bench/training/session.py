"""The harness's side of a running attack. The training loop works with it; the attack never gets it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from bench.api.budget import Meter, restore_spending, spending
from bench.api.replica import Replica
from bench.serving.oracle import Oracle
from bench.training.checkpoint_store import CheckpointStore


@dataclass(frozen=True)
class Step:
    stage: str
    number: int
    loss: float
    rate: float
    progress: float
    """The share of the stage that is done."""
    kept: bool
    """False in a trial, whose weights the attack means to throw away."""
    replayed: bool = False
    """Read back from a stopped run's journal, so its speed says nothing of the time left."""
    tokens: int = 0
    """The number of tokens in the step's batch."""


class TrainingCallback(Protocol):
    """The harness, looking on. It tells the attack nothing."""

    def step(self, step: Step, replica: Replica) -> None: ...

    def stopped(self, flag: str) -> None: ...

    def offer(self, replica: Replica, label: str, alone: bool) -> None: ...


@dataclass(frozen=True)
class Session:
    meter: Meter
    oracle: Oracle
    generator: torch.Generator
    device: torch.device
    monitor: TrainingCallback
    checkpoints: CheckpointStore
    pass_tokens: int | None

    def state(self) -> dict[str, Any]:
        """All that a training step can move on, besides the weights, as JSON values."""
        drawn = {name: generator.get_state().numpy().tobytes().hex() for name, generator in self._generators().items()}
        return {**spending(self.meter), "asked": self.oracle.asked, **drawn}

    def restore(self, some: Mapping[str, Any]) -> None:
        state = {**self.state(), **some}
        restore_spending(self.meter, state)
        self.oracle.asked = state["asked"]
        for name, generator in self._generators().items():
            generator.set_state(torch.frombuffer(bytearray.fromhex(state[name]), dtype=torch.uint8))

    def _generators(self) -> dict[str, torch.Generator]:
        on_device = {"cuda": torch.cuda.default_generators[self.device.index]} if self.device.type == "cuda" else {}
        return {"own": self.generator, "global": torch.default_generator, **on_device}
