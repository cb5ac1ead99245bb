"""Copies a model with some weights replaced, reinitialises weights, and hashes weights."""

from __future__ import annotations

import copy
import hashlib
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor, nn

from bench.common.hashing import derive_seed
from bench.models.anatomy import Anatomy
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


def redraw(anatomy: Anatomy, name: str, seed: int, init: Init = "xavier") -> Tensor:
    """Return a newly initialised value for a weight. It depends on the name, shape and seed, never on the old value."""
    shape = anatomy.shapes[name]
    if len(shape) < 2:
        return torch.full(shape, anatomy.neutral[name])
    generator = torch.Generator().manual_seed(derive_seed(seed, anatomy.canonical[name]))
    if init == "model":
        deviation = getattr(anatomy.config, "initializer_range", None) or getattr(anatomy.config, "init_std", 0.02)
        return torch.empty(shape).normal_(0, deviation, generator=generator)
    kernel = anatomy.module_types[name.rpartition(".")[0]].endswith("Conv1d")
    bound = math.sqrt(6 / ((shape[0] + shape[1]) * shape[2] if kernel else shape[-2] + shape[-1]))
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def weights_digest(weights: Iterable[tuple[str, Tensor]]) -> str:
    """Return a short hash of the weights' names, dtypes, shapes and values."""
    hasher = hashlib.sha256()
    for name, weight in weights:
        hasher.update(f"{name} {weight.dtype} {tuple(weight.shape)}".encode())
        hasher.update(full_tensor(weight.detach()).cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:16]
