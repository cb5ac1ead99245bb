"""The attacker's own copy of the model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from bench.api.budget import Meter
from bench.common.errors import NotReplayable
from bench.models.anatomy import EMBED, Part
from bench.models.batch import Batch
from bench.models.chunked_loss import RowLoss, chunked_loss
from bench.models.flops import backward_flops, forward_flops
from bench.models.forward import Network, check_inputs
from bench.models.shards import is_shard, local, matching, whole
from bench.models.ties import untie
from bench.models.weights import ByName

LOGITS_AT_ONCE = 2**24


@dataclass(frozen=True)
class SharedWeights:
    """What a replica has in common with the served model, until it changes a weight."""

    weights: Collection[str] = ()
    """Those that start as the served model's, and may be in its memory."""
    blocks: int = 0
    """How many of the served model's layers come before any secured part."""
    below: Callable[[Batch], Tensor] | None = None
    """What leaves them."""


@dataclass(frozen=True)
class Update:
    """A low-rank update that is being trained beside a matrix."""

    delta: Callable[[], Tensor]
    flops: float
    """Of one token's forward pass."""


class ParameterStore:
    """A replica's parameters, as the harness reads and trains them."""

    def __init__(self, network: Network, lent: Collection[str]) -> None:
        self.network = network
        self.parameters: dict[str, nn.Parameter] = dict(network.net.named_parameters(remove_duplicate=False))
        self.lent = set(lent)
        self.updates: dict[str, Update] = {}
        self.outdated = False
        """While steps are replayed, the weights are not yet those that the steps left."""

    def read(self, name: str) -> Tensor:
        self.check_current()
        weight = whole(self.parameters[name].detach(), name).float()
        return weight + self.updates[name].delta() if name in self.updates else weight

    def check_current(self) -> None:
        if self.outdated:
            raise NotReplayable

    def own(self, name: str) -> nn.Parameter:
        """The parameter, in float32 and with memory of its own, so that it can be written to."""
        weight = self.parameters[name]
        if (first := self.network.anatomy.canonical[name]) in self.lent:
            self.lent.remove(first)
            if not is_shard(weight):
                weight.data = weight.data.to(torch.float32, copy=True)
        return weight

    def shown(self, name: str) -> Tensor:
        self.check_current()
        weight = self.parameters[name]
        if not is_shard(weight):
            return self.own(name)
        gathered = whole(weight, name)
        if weight.requires_grad:
            return gathered
        with torch.inference_mode():  # A write to the gathered copy would be lost, and this makes it an error.
            return gathered.clone()


class Replica:
    """The victim's architecture, which computes in float32. Each forward and backward pass is charged to the budget."""

    def __init__(
        self,
        network: Network,
        meter: Meter,
        autocast: bool,
        shared: SharedWeights | None = None,
        starts: Collection[int] = (),
    ) -> None:
        self._network, self._meter, self._autocast, self._starts = network, meter, autocast, starts
        self._start: int | None = None
        self.anatomy = network.anatomy
        self.device: torch.device = network.net.device
        self._shared = shared or SharedWeights()
        self._held = ParameterStore(network, self._shared.weights)
        self._bottom = {self.anatomy.canonical[n] for n in self.anatomy.weights(Part(EMBED, self._shared.blocks - 1))}

    @property
    def weights(self) -> Mapping[str, nn.Parameter]:
        """Every weight by name. They are frozen outside training. In a sharded cell, write to them with `load`."""
        return cast("Mapping[str, nn.Parameter]", ByName(self._held.parameters, self._held.shown))

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, value in weights.items():
            weight = self._held.own(name)
            if value.shape != weight.shape:
                raise ValueError(f"{name} has shape {self.anatomy.shapes[name]}, not {tuple(value.shape)}.")
            local(weight).copy_(matching(value, weight))

    def untie(self) -> None:
        """Give a tied head a matrix of its own, so that it and the embeddings can change apart."""
        if self.anatomy.tied:
            net, head = self._network.net, self.anatomy.head_matrix
            untie(net, self._held.read(head).clone())
            self.anatomy = self._network.anatomy = self.anatomy.untied()
            self._held.parameters[head] = net.get_parameter(head)

    @property
    def start(self) -> int | None:
        """A token that the copy reads before every text when it is scored or saved. `run` takes batches as they are."""
        return self._start

    @start.setter
    def start(self, token: int | None) -> None:
        if token is not None and token not in self._starts:
            raise ValueError(
                f"A copy can't start with the token {token}. Take one of target.codec.possible_starts, "
                "and give it the embedding that you want."
            )
        self._start = token

    def copy_of(self, names: Collection[str]) -> dict[str, Tensor]:
        return {name: self._held.read(name).clone() for name in names}

    def logits(self, batch: Batch) -> Tensor:
        """`[tokens, vocabulary]`."""
        return self.run(self.anatomy.whole, batch)

    def run(self, part: Part, batch: Batch, inputs: Tensor | None = None) -> Tensor:
        """Any part, secured or not, on `[tokens, width]` inputs (none if it starts at the embeddings)."""
        hidden = self._body(part, batch, inputs)
        output = self._head(hidden) if part.last == self.anatomy.num_layers else hidden.float()
        return self._charging(output, part, batch, inputs)

    def losses(self, batch: Batch, loss: RowLoss, part: Part | None = None, inputs: Tensor | None = None) -> Tensor:
        """`loss(rows, logits)` for a few rows at a time, joined, so that the batch's logits are never held whole.

        Only the logits carry gradients out of `loss`. Given a `part` that ends short of the head, it gets that part's
        output instead, all at once.
        """
        part, head = part or self.anatomy.whole, self.anatomy.head_weights
        if part.last != self.anatomy.num_layers:
            return loss(slice(0, batch.tokens), self.run(part, batch, inputs))
        trained = list(
            dict.fromkeys(self._held.parameters[name] for name in head if self._held.parameters[name].requires_grad)
        )
        rows = max(LOGITS_AT_ONCE // self.anatomy.config.vocab_size >> self._network.thrift // 2, 1)
        losses = chunked_loss(self._body(part, batch, inputs), self._head, trained, loss, rows)
        return self._charging(losses, part, batch, inputs)

    def _body(self, part: Part, batch: Batch, inputs: Tensor | None) -> Tensor:
        self._held.check_current()
        check_inputs(part, batch, inputs)
        self._meter.charge(forward_flops(self.anatomy, part, batch))
        shared = self._shared
        if shared.below and part.first == EMBED and part.last >= shared.blocks and self._bottom <= self._held.lent:
            part, inputs = Part(shared.blocks, part.last), shared.below(batch)
        with self._precision():
            return self._network.body(part, batch, inputs)

    def _head(self, hidden: Tensor) -> Tensor:
        with self._precision():
            return self._network.head(hidden).float()

    def _precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self._autocast and torch.is_grad_enabled())

    def _charging(self, output: Tensor, part: Part, batch: Batch, inputs: Tensor | None) -> Tensor:
        if output.requires_grad:
            trained = {name for name, weight in self._held.parameters.items() if weight.requires_grad}
            adapters = {name: update.flops for name, update in self._held.updates.items()}
            to_inputs = inputs is not None and inputs.requires_grad
            cost = backward_flops(self.anatomy, part, batch, trained, to_inputs, adapters)
            output.register_hook(lambda _: self._meter.charge(cost))
        return output


def parameter_store_of(replica: Replica) -> ParameterStore:
    """For the harness. It is no member, since its network runs with no charge to the budget."""
    return replica._held
