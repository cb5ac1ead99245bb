"""A model as it is scored: a network, its text codec, and whatever a defense does to its logits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from bench.common.hashing import derive_seed
from bench.models.codec import Codec
from bench.models.keys import Key

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from bench.models.inference.lower_states import LowerStates

LogitTransform = Callable[[Tensor, torch.Generator], Tensor]
"""Maps one position's logits to those that are served, drawing any noise from the generator."""


@dataclass(frozen=True)
class Predictor:
    net: PreTrainedModel
    codec: Codec
    transform: LogitTransform | None = None
    stream: int = 0
    """Each stream has its own noise."""
    noise_key: Key | None = None
    """What keeps the noise secret. Without it, whoever knows `stream` can draw the same."""
    lower: LowerStates | None = None
    """Given only if the network's lower layers are those whose states it holds."""

    def serve(self, logits: Tensor, keys: Sequence[int]) -> Tensor:
        """Apply the transform to `[positions, vocabulary]` logits.

        Each position draws its noise from its own key, so batching, chunking and resuming change nothing.
        """
        if self.transform is None:
            return logits
        generator = torch.Generator(logits.device)
        rows = zip(logits, keys, strict=True)
        return torch.stack([self.transform(row, self._set_for(key, generator)) for row, key in rows])

    def _set_for(self, position: int, generator: torch.Generator) -> torch.Generator:
        if self.noise_key is None:
            return generator.manual_seed(derive_seed(self.stream, position))
        return self.noise_key.branch(self.stream, position).fill(generator)


def prefix_keys(ids: Sequence[int], key: int = 0) -> list[int]:
    """The noise key of each position in scoring: a hash of the tokens up to it. `key` continues an earlier prefix."""
    keys = []
    for token in ids:
        key = (key * 1_000_003 + token + 1) % (2**61 - 1)
        keys.append(key)
    return keys
