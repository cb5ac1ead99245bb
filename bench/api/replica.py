"""The attacker's own copy of the model."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from types import MappingProxyType

import torch
from torch import Tensor, nn

from bench.api.budget import Meter
from bench.models.anatomy import Part
from bench.models.batch import Batch
from bench.models.flops import backward_flops, forward_flops
from bench.models.forward import Network, check_inputs


class Replica:
    """The victim's architecture, in float32. Each forward and backward pass is charged to the budget."""

    def __init__(self, network: Network, meter: Meter, autocast: bool) -> None:
        self._network, self._meter, self._autocast = network, meter, autocast
        self.anatomy = network.anatomy
        self.device: torch.device = network.net.device
        self.weights: Mapping[str, nn.Parameter] = MappingProxyType(
            dict(network.net.named_parameters(remove_duplicate=False))
        )
        """Every weight by name. They are frozen outside training."""

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, value in weights.items():
            if value.shape != self.weights[name].shape:
                raise ValueError(f"{name} has shape {self.anatomy.shapes[name]}, not {tuple(value.shape)}.")
            self.weights[name].copy_(value)

    def copy_of(self, names: Collection[str]) -> dict[str, Tensor]:
        return {name: self.weights[name].detach().clone() for name in names}

    def logits(self, batch: Batch) -> Tensor:
        """`[tokens, vocabulary]`."""
        return self.run(self.anatomy.whole, batch)

    def run(self, part: Part, batch: Batch, inputs: Tensor | None = None) -> Tensor:
        """Any part, secured or not, on `[tokens, width]` inputs (none if it starts at the embeddings)."""
        check_inputs(part, batch, inputs)
        self._meter.charge(forward_flops(self.anatomy, part, batch))
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._autocast and torch.is_grad_enabled()):
            output = self._network.run(part, batch, inputs).float()
        if output.requires_grad:
            trained = {name for name, weight in self.weights.items() if weight.requires_grad}
            cost = backward_flops(self.anatomy, part, batch, trained, inputs is not None and inputs.requires_grad)
            output.register_hook(lambda _: self._meter.charge(cost))
        return output
