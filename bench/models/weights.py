"""Copies a model with some weights replaced, reinitialises weights, and hashes weights."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor, nn

from bench.common.checksums import checksums
from bench.common.hashing import derive_seed, digest
from bench.models.anatomy import Anatomy
from bench.models.keyed_random import normal_tensor, uniform_tensor
from bench.models.shards import full_tensor, is_sharded, sharded_copy_with_weights

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Init = Literal["xavier", "model"]
"""How matrices are initialised: Xavier-uniform, or normal with the model's own `initializer_range`."""


class LazyTensors(Mapping[str, Tensor]):
    """A lazy mapping from names to tensors, which calls `read(name)` at each look-up."""

    def __init__(self, names: Collection[str], read: Callable[[str], Tensor]) -> None:
        self._names, self._read = names, read

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def copy_with_weights(net: PreTrainedModel, weights: Mapping[str, Tensor]) -> PreTrainedModel:
    """Return a copy of `net` with these weights replaced. It shares all others, and tied weights stay tied."""
    if is_sharded(net):
        return sharded_copy_with_weights(net, weights.items())
    memo: dict[int, nn.Parameter] = {id(weight): weight for weight in net.parameters()}
    for name, value in weights.items():
        memo[id(net.get_parameter(name))] = nn.Parameter(value.detach(), requires_grad=False)
    return copy.deepcopy(net, memo)


def redraw(anatomy: Anatomy, name: str, seed: int, init: Init = "xavier", device: torch.device | str = "cpu") -> Tensor:
    """Return a newly initialised float32 value for a weight, drawn on `device`.

    It depends on the name, the shape and the seed, and neither on the old value nor on the device.
    """
    shape = anatomy.shapes[name]
    if len(shape) < 2:
        return torch.full(shape, anatomy.neutral[name], device=device)
    seed = derive_seed(seed, anatomy.canonical[name])
    if init == "model":
        deviation = getattr(anatomy.config, "initializer_range", None) or getattr(anatomy.config, "init_std", 0.02)
        return normal_tensor(seed, shape, deviation, device)
    kernel = anatomy.module_types[name.rpartition(".")[0]].endswith("Conv1d")
    bound = math.sqrt(6 / ((shape[0] + shape[1]) * shape[2] if kernel else shape[-2] + shape[-1]))
    return uniform_tensor(seed, shape, bound, device)


def weight_checksums(weights: Iterable[tuple[str, Tensor]]) -> list[tuple[str, str]]:
    """Return each name with its weight's checksum. Shards are gathered one at a time, so all ranks must ask."""
    names: list[str] = []

    def gathered() -> Iterator[Tensor]:
        for name, weight in weights:
            names.append(name)
            yield full_tensor(weight.detach())

    found = checksums(gathered())
    return list(zip(names, found, strict=True))


def weights_digest(weights: Iterable[tuple[str, Tensor]]) -> str:
    """Return a short hash of the weights' names and checksums. It differs between a CPU and an accelerator."""
    return digest(weight_checksums(weights))
