"""`Predictor`: a model bundled with its tokenizer and with any change that a defense makes to its logits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch import Tensor

from bench.common.hashing import derive_seed
from bench.models.batch import upload
from bench.models.codec import Codec
from bench.models.inference.transforms import KeyedPositions, LogitTransform, is_batched

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from bench.models.inference.lower_states import LowerStates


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

    def serve(self, logits: Tensor, keys: Sequence[int] | Tensor) -> Tensor:
        """Apply the transform to `[positions, vocabulary]` logits.

        Each position draws its noise from its own key, so batching, resuming and the device change nothing.
        """
        transform = self.transform
        if transform is None or not len(logits):
            return logits
        if len(keys) != len(logits):
            raise ValueError(f"There are {len(keys)} keys for {len(logits)} positions. Give one key for each.")
        if not is_batched(transform):
            # Each kind of device has another generator, so only on the host are a position's draws always the same.
            generator = torch.Generator()
            rows = zip(logits.cpu(), keys.tolist() if isinstance(keys, Tensor) else keys, strict=True)
            return upload(torch.stack([transform(row, self._seed_for(k, generator)) for row, k in rows]), logits.device)
        if not isinstance(keys, Tensor):
            keys = torch.from_numpy(np.array([int(key) % 2**64 for key in keys], np.uint64).view(np.int64))
        served = transform.batched(logits, KeyedPositions(self._secret, upload(keys.long(), logits.device)))
        if served.shape != logits.shape:
            raise ValueError(
                f"{type(transform).__name__}.batched returned the shape {list(served.shape)}, and must keep the "
                f"logits' shape, {list(logits.shape)}. Set a logit that is withheld to minus infinity."
            )
        return served

    @property
    def _secret(self) -> int:
        if self.noise_key is None:
            return derive_seed(self.stream)
        return int.from_bytes(self.noise_key.branch("keyed", self.stream).secret[:16])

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
