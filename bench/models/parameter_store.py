"""The parameters of a replica, which share the served model's memory until they are written to."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bench.common.errors import NotReplayable
from bench.models.batch import Batch
from bench.models.forward import Network
from bench.models.shards import full_tensor, is_shard


@dataclass(frozen=True)
class SharedWeights:
    """The weights and activations that a replica shares with the served model, until it changes them."""

    weights: Collection[str] = ()
    """The names of the weights that start equal to the served model's, and may share its memory."""
    blocks: int = 0
    """How many of the served model's layers come before any secured part."""
    below: Callable[[Batch], Tensor] | None = None
    """Returns the cached output of those layers for a batch."""


@dataclass(frozen=True)
class LowRankUpdate:
    """A low-rank update that is being trained beside a matrix."""

    delta: Callable[[], Tensor]
    flops: float
    """What the update adds to one token's forward pass."""


class ParameterStore:
    """Holds a replica's parameters, and copies a shared one before it is first written to."""

    def __init__(self, network: Network, shared: Collection[str]) -> None:
        self.network = network
        self.parameters: dict[str, nn.Parameter] = dict(network.net.named_parameters(remove_duplicate=False))
        self.shared = set(shared)
        self.updates: dict[str, LowRankUpdate] = {}
        self.outdated = False
        """True while a resumed run replays its steps, before the checkpoint's weights are loaded."""

    def read(self, name: str) -> Tensor:
        """Return a weight's whole value in float32, including any low-rank update that is being trained."""
        self.check_current()
        weight = full_tensor(self.parameters[name].detach(), name).float()
        return weight + self.updates[name].delta() if name in self.updates else weight

    def check_current(self) -> None:
        """Raise `NotReplayable` if the weights are still to be restored from a checkpoint."""
        if self.outdated:
            raise NotReplayable

    def materialize(self, name: str) -> nn.Parameter:
        """Return the parameter ready to be written to: in float32, and no longer sharing memory."""
        weight = self.parameters[name]
        if (first := self.network.anatomy.canonical[name]) in self.shared:
            self.shared.remove(first)
            if not is_shard(weight):
                weight.data = weight.data.to(torch.float32, copy=True)
        return weight

    def for_attack(self, name: str) -> Tensor:
        """Return a weight as `Replica.weights` gives it: materialized, or gathered if it is sharded."""
        self.check_current()
        weight = self.parameters[name]
        if not is_shard(weight):
            return self.materialize(name)
        gathered = full_tensor(weight, name)
        if weight.requires_grad:
            return gathered
        with torch.inference_mode():  # A write to the gathered copy would be lost, and this makes it an error.
            return gathered.clone()
