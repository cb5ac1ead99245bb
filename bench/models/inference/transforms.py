"""The two forms of a transform of the logits, and the random numbers that the batched form is given."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Protocol, TypeGuard

import torch
from torch import Tensor

from bench.models import keyed_random

LogitTransform = Callable[[Tensor, torch.Generator], Tensor]
"""A function from one position's logits to the logits that are served. It draws any noise from the generator."""


class Positions(ABC):
    """The positions whose logits a `Transform` is given at once. Each position has random numbers of its own.

    A position's numbers don't depend on the others that share its pass, or on the device. Each call draws new ones.
    """

    @abstractmethod
    def rand(self, *shape: int) -> Tensor:
        """Draw `[positions, *shape]` float32 values on the logits' device, uniform from 0 to 1, and never 1."""

    @abstractmethod
    def randn(self, *shape: int) -> Tensor:
        """Draw `[positions, *shape]` float32 values on the logits' device, from the standard normal distribution."""


class KeyedPositions(Positions):
    """Draws from the keyed generator, in which each position's key and the number of the draw name a stream."""

    def __init__(self, secret: int, keys: Tensor) -> None:
        self._secret, self._keys, self._draws = secret, keys, count()

    def rand(self, *shape: int) -> Tensor:
        streams = keyed_random.streams_of(self._keys, next(self._draws))
        return keyed_random.uniform(self._secret, streams, math.prod(shape)).reshape(len(streams), *shape)

    def randn(self, *shape: int) -> Tensor:
        return keyed_random.to_normal(self.rand(*shape))


class OnePosition(Positions):
    """Draws with torch's own functions from a generator, whose values an export replaces by a cipher's."""

    def __init__(self, generator: torch.Generator, device: torch.device) -> None:
        self._generator, self._device = generator, device

    def rand(self, *shape: int) -> Tensor:
        return torch.rand(1, *shape, generator=self._generator, device=self._device)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(1, *shape, generator=self._generator, device=self._device)


class BatchedTransform(Protocol):
    def batched(self, logits: Tensor, positions: Positions) -> Tensor: ...


def is_batched(transform: object) -> TypeGuard[BatchedTransform]:
    """Whether `batched` defines the transform. Of it and `__call__`, the one in the most derived class counts."""
    defined = (name for kind in type(transform).__mro__ for name in ("__call__", "batched") if name in vars(kind))
    return next(defined, None) == "batched"


def at_one_position(transform: BatchedTransform, logits: Tensor, generator: torch.Generator) -> Tensor:
    """Run a batched transform on one position's `[vocabulary]` logits."""
    return transform.batched(logits[None], OnePosition(generator, logits.device))[0]


def by_position(transform: LogitTransform) -> LogitTransform:
    """Return a function that runs a transform of either form on one position at a time."""
    return partial(at_one_position, transform) if is_batched(transform) else transform
