"""Low-rank updates of a replica's matrices, by peft's LoRA layers."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from bench.api.matrices import is_product, upright
from bench.common.hashing import derive_seed
from bench.models.anatomy import Anatomy
from bench.models.keyed_random import normal_tensor
from bench.models.parameter_store import LowRankUpdate, ParameterStore
from bench.models.shards import local_rows, local_tensor

ADAPTER = "default"


def adaptable(anatomy: Anatomy, name: str) -> bool:
    """Return whether the named weight is a matrix that can take a LoRA adapter."""
    return is_product(anatomy, name) and anatomy.module_types[name.removesuffix(".weight")] in ("Linear", "Conv1D")


class Adapters:
    """LoRA adapters of one rank for the named matrices of a replica."""

    def __init__(
        self, store: ParameterStore, names: Collection[str], rank: int, seed: int, in_16_bits: bool, rescaled: bool
    ) -> None:
        """With `in_16_bits`, a 16-bit matrix stays so, even when its update is merged.

        With `rescaled`, an optimiser's step moves a matrix's elements about as far as it would without the adapter, so
        that a learning rate which was meant for whole updates still suits.
        """
        from peft import LoraConfig, inject_adapter_in_model

        self._store, anatomy, device = store, store.network.anatomy, store.network.net.device
        self.rank, self._in_16_bits = rank, in_16_bits
        sizes = (upright(anatomy, name, torch.empty(anatomy.shapes[name], device="meta")).shape for name in names)
        # peft would size an adapter by this process's rows of a sharded matrix, so it is shown empty ones.
        shells = nn.Sequential(*(nn.Linear(inputs, outputs, bias=False, device="meta") for outputs, inputs in sizes))
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules=[str(place) for place in range(len(names))])
        adapted = inject_adapter_in_model(config, shells, low_cpu_mem_usage=True)
        self._layers = dict(zip(names, adapted, strict=True))
        self.parameters: dict[str, nn.Parameter] = {}
        self.sizes = {name: rank * sum(anatomy.shapes[name]) for name in names}
        """How many numbers each matrix's adapter has."""
        for name, layer in self._layers.items():
            down, up = layer.lora_A[ADAPTER], layer.lora_B[ADAPTER]
            drawn = normal_tensor(derive_seed(seed, name), down.weight.shape, down.in_features**-0.5, device)
            down.weight = self.parameters[f"{name}.A"] = nn.Parameter(drawn)
            up.weight = self.parameters[f"{name}.B"] = nn.Parameter(torch.zeros(up.weight.shape, device=device))
            layer.scaling[ADAPTER] = (down.in_features / rank) ** 0.5 if rescaled else 1.0
            layer.cast_input_dtype_enabled = False  # Autocast would only cast the input back again.

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Attach the adapters for the duration of the block, and then merge them into the matrices."""
        store, net = self._store, self._store.network.net
        for name, layer in self._layers.items():
            if self._stays_16_bit(name):
                store.shared.discard(name)  # Its memory may still be the victim's, which is never written to here.
            else:
                store.materialize(name)
            layer.base_layer = net.get_submodule(module := name.removesuffix(".weight"))
            net.set_submodule(module, layer)
            store.updates[name] = LowRankUpdate(partial(self._delta, name), 2.0 * self.sizes[name])
        try:
            yield
        finally:
            for name, layer in self._layers.items():
                net.set_submodule(name.removesuffix(".weight"), layer.base_layer)
                if not self._stays_16_bit(name):
                    local_tensor(store.parameters[name]).add_(local_rows(self._delta(name), store.parameters[name]))
                elif not store.outdated:
                    store.write(name, store.stored(name))
            store.updates.clear()

    def _stays_16_bit(self, name: str) -> bool:
        return self._in_16_bits and self._store.parameters[name].dtype.itemsize == 2

    @torch.no_grad()
    def _delta(self, name: str) -> Tensor:
        return upright(self._store.network.anatomy, name, self._layers[name].get_delta_weight(ADAPTER))
