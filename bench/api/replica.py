"""The attacker's own copy of the model."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Literal, cast

import torch
from torch import Tensor, nn

from bench.api.budget import Meter
from bench.models.anatomy import EMBED, Part
from bench.models.batch import Batch
from bench.models.chunked_loss import RowLoss, chunked_loss
from bench.models.flops import backward_flops, forward_flops
from bench.models.forward import Network, check_inputs
from bench.models.parameter_store import ParameterStore, SharedWeights
from bench.models.shards import local_rows, local_tensor
from bench.models.ties import untie
from bench.models.weights import LazyTensors

LOGITS_AT_ONCE = 2**24
WeightStatus = Literal["exact", "estimate", "random"]
"""How much the attacker knows of a weight: the victim's own value, an approximation of it, or nothing."""


class Replica:
    """The attacker's trainable copy of the victim, which `Target.replica()` makes.

    It has the victim's architecture and computes in float32. Each forward and backward pass is charged to the budget.
    """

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
        self.status: dict[str, WeightStatus] = {
            name: "exact" if first in self._shared.weights else "random"
            for name, first in self.anatomy.canonical.items()
        }
        """What is known of each weight. `load` and `train` keep it up to date, for the later steps of a chain."""
        self._store = ParameterStore(network, self._shared.weights)
        self._bottom = {self.anatomy.canonical[n] for n in self.anatomy.weights(Part(EMBED, self._shared.blocks - 1))}

    @property
    def weights(self) -> Mapping[str, nn.Parameter]:
        """Every parameter by name, frozen outside training. If the model is sharded, change them only with `load`."""
        return cast("Mapping[str, nn.Parameter]", LazyTensors(self._store.parameters, self._store.for_attack))

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor], status: WeightStatus = "estimate") -> None:
        """Copy these values into the weights of the same names, and give those weights this status."""
        self.mark(weights, status)
        for name, value in weights.items():
            weight = self._store.materialize(name)
            if value.shape != weight.shape:
                raise ValueError(f"{name} has shape {self.anatomy.shapes[name]}, not {tuple(value.shape)}.")
            local_tensor(weight).copy_(local_rows(value, weight))

    def mark(self, names: Collection[str], status: WeightStatus) -> None:
        """Set the status of the named weights, and of any that are tied to them."""
        canonical = self.anatomy.canonical
        marked = {canonical[name] for name in names}
        self.status.update({name: status for name, first in canonical.items() if first in marked})

    def untie(self) -> None:
        """Give a tied head a matrix of its own, so that it and the embeddings can change apart."""
        if self.anatomy.tied:
            net, head = self._network.net, self.anatomy.head_matrix
            untie(net, self._store.read(head).clone())
            self.anatomy = self._network.anatomy = self.anatomy.untied()
            self._store.parameters[head] = net.get_parameter(head)

    @property
    def start(self) -> int | None:
        """A token that is put before every text when the replica is scored or saved. `run` doesn't add it."""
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
        """Return float32 copies of the named weights, which `load` can restore later."""
        return {name: self._store.read(name).clone() for name in names}

    def logits(self, batch: Batch) -> Tensor:
        """Run the whole replica, and return its `[tokens, vocabulary]` logits."""
        return self.run(self.anatomy.whole, batch)

    def run(self, part: Part, batch: Batch, inputs: Tensor | None = None) -> Tensor:
        """Run any part of the replica on `[tokens, width]` inputs. A part that starts at the embeddings takes none."""
        hidden = self._body(part, batch, inputs)
        output = self._head(hidden) if part.last == self.anatomy.num_layers else hidden.float()
        return self._charge_on_backward(output, part, batch, inputs)

    def losses(self, batch: Batch, loss: RowLoss, part: Part | None = None, inputs: Tensor | None = None) -> Tensor:
        """Return the per-token losses of a batch, without holding all its logits in memory at once.

        `loss(rows, logits)` is called for one slice of rows at a time, and only its `logits` carry gradients. If `part`
        ends before the head, `loss` is called once, with that part's output in place of logits.
        """
        part, head = part or self.anatomy.whole, self.anatomy.head_weights
        if part.last != self.anatomy.num_layers:
            return loss(slice(0, batch.tokens), self.run(part, batch, inputs))
        trained = list(
            dict.fromkeys(self._store.parameters[name] for name in head if self._store.parameters[name].requires_grad)
        )
        halvings = math.ceil(self._network.microbatch_splits / 2)
        rows = max(LOGITS_AT_ONCE // self.anatomy.config.vocab_size >> halvings, 1)
        losses = chunked_loss(self._body(part, batch, inputs), self._head, trained, loss, rows)
        return self._charge_on_backward(losses, part, batch, inputs)

    def _body(self, part: Part, batch: Batch, inputs: Tensor | None) -> Tensor:
        self._store.check_current()
        check_inputs(part, batch, inputs)
        self._meter.charge(forward_flops(self.anatomy, part, batch))
        shared = self._shared
        if shared.below and part.first == EMBED and part.last >= shared.blocks and self._bottom <= self._store.shared:
            part, inputs = Part(shared.blocks, part.last), shared.below(batch)
        with self._precision():
            return self._network.body(part, batch, inputs)

    def _head(self, hidden: Tensor) -> Tensor:
        with self._precision():
            return self._network.head(hidden).float()

    def _precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self._autocast and torch.is_grad_enabled())

    def _charge_on_backward(self, output: Tensor, part: Part, batch: Batch, inputs: Tensor | None) -> Tensor:
        if output.requires_grad:
            trained = {name for name, weight in self._store.parameters.items() if weight.requires_grad}
            adapters = {name: update.flops for name, update in self._store.updates.items()}
            to_inputs = inputs is not None and inputs.requires_grad
            cost = backward_flops(self.anatomy, part, batch, trained, to_inputs, adapters)
            output.register_hook(lambda _: self._meter.charge(cost))
        return output


def parameter_store_of(replica: Replica) -> ParameterStore:
    """Return the replica's parameter store, for the harness.

    It is not a member of `Replica`, because the store's network runs without being charged to the budget.
    """
    return replica._store
