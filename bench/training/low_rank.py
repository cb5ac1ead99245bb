"""Low-rank updates of a replica's matrices, by peft's LoRA layers."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from bench.api.matrices import is_product, upright
from bench.models.anatomy import Anatomy
from bench.models.parameter_store import LowRankUpdate, ParameterStore
from bench.models.shards import local_rows, local_tensor

ADAPTER = "default"


def adaptable(anatomy: Anatomy, name: str) -> bool:
    """Return whether the named weight is a matrix that can take a LoRA adapter."""
    return is_product(anatomy, name) and anatomy.module_types[name.removesuffix(".weight")] in ("Linear", "Conv1D")


class Adapters:
    """LoRA adapters of one rank for the named matrices of a replica."""

    def __init__(self, store: ParameterStore, names: Collection[str], rank: int, generator: torch.Generator) -> None:
        from peft import LoraConfig, inject_adapter_in_model

        self._store, anatomy, device = store, store.network.anatomy, store.network.net.device
        sizes = (upright(anatomy, name, torch.empty(anatomy.shapes[name], device="meta")).shape for name in names)
        # peft would size an adapter by this process's rows of a sharded matrix, so it is shown empty ones.
        shells = nn.Sequential(*(nn.Linear(inputs, outputs, bias=False, device="meta") for outputs, inputs in sizes))
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules=[str(place) for place in range(len(names))])
        self._layers = dict(zip(names, inject_adapter_in_model(config, shells), strict=True))
        self.parameters: dict[str, nn.Parameter] = {}
        for name, layer in self._layers.items():
            down, up = layer.lora_A[ADAPTER], layer.lora_B[ADAPTER]
            drawn = torch.randn(down.weight.shape, generator=generator) / down.in_features**0.5
            down.weight = self.parameters[f"{name}.A"] = nn.Parameter(drawn.to(device))
            up.weight = self.parameters[f"{name}.B"] = nn.Parameter(torch.zeros(up.weight.shape, device=device))

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Attach the adapters for the duration of the block, and then merge them into the matrices."""
        store, net = self._store, self._store.network.net
        for name, layer in self._layers.items():
            store.materialize(name)
            layer.base_layer = net.get_submodule(module := name.removesuffix(".weight"))
            net.set_submodule(module, layer)
            size = sum(self.parameters[f"{name}.{factor}"].numel() for factor in "AB")
            store.updates[name] = LowRankUpdate(partial(self._delta, name), 2.0 * size)
        try:
            yield
        finally:
            store.updates.clear()
            for name, layer in self._layers.items():
                net.set_submodule(name.removesuffix(".weight"), layer.base_layer)
                local_tensor(store.parameters[name]).add_(local_rows(self._delta(name), store.parameters[name]))

    @torch.no_grad()
    def _delta(self, name: str) -> Tensor:
        return upright(self._store.network.anatomy, name, self._layers[name].get_delta_weight(ADAPTER))
