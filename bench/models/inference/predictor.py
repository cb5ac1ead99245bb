"""`Predictor`: a model bundled with its tokenizer and with any change that a defense makes to its logits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from bench.common.hashing import derive_seed
from bench.models.codec import Codec

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from bench.models.inference.lower_states import LowerStates

LogitTransform = Callable[[Tensor, torch.Generator], Tensor]
"""A function from one position's logits to the logits that are served. It draws any noise from the generator."""


class NoiseKey(Protocol):
    """A secret that seeds generators. `Key` in serving/keys.py implements it."""

    def branch(self, *names: object) -> NoiseKey: ...

    def fill(self, generator: torch.Generator) -> torch.Generator: ...

    @property
    def secret(self) -> bytes: ...


@dataclass(frozen=True)
class Predictor:
    """A model ready for scoring or generation: its network, its codec, and an optional transform of its logits."""

    net: PreTrainedModel
    codec: Codec
    transform: LogitTransform | None = None
    stream: int = 0
    """Selects the transform's random stream. Different values give independent noise."""
    noise_key: NoiseKey | None = None
    """A secret key that seeds the noise. Without one, anyone who knows `stream` can reproduce the noise."""
    lower: LowerStates | None = None
    """Cached outputs of the lower layers. Set it only if the network's lower layers equal those that were cached."""

    def serve(self, logits: Tensor, keys: Sequence[int]) -> Tensor:
        """Apply the transform to `[positions, vocabulary]` logits.

        Each position draws its noise from its own prefix hash, so batching, chunking and resuming change nothing.
        """
        if self.transform is None:
            return logits
        generator = torch.Generator(logits.device)
        rows = zip(logits, keys, strict=True)
        return torch.stack([self.transform(row, self._seed_for(key, generator)) for row, key in rows])

    def _seed_for(self, position: int, generator: torch.Generator) -> torch.Generator:
        if self.noise_key is None:
            return generator.manual_seed(derive_seed(self.stream, position))
        return self.noise_key.branch(self.stream, position).fill(generator)


def prefix_keys(ids: Sequence[int], key: int = 0) -> list[int]:
    """Return a rolling hash of the tokens up to each position, which seeds a defense's noise there.

    To continue an earlier prefix, pass its last hash as `key`.
    """
    keys = []
    for token in ids:
        key = (key * 1_000_003 + token + 1) % (2**61 - 1)
        keys.append(key)
    return keys
