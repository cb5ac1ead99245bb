"""Secret keys, which seed what the customer must not predict: a defense's keys and noise, and a game's secret."""

from __future__ import annotations

import hashlib
import json
import random
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch

from bench.models.loading.source import ModelSource

KEY_BYTES = 32
_WORDS = 624
"""The number of 32-bit words in a Mersenne Twister's state."""
_TWISTER = slice(3, 3 + _WORDS)
"""Where torch keeps those words in a CPU generator's state, read as 64-bit fields."""


@dataclass(frozen=True)
class Key:
    """A 256-bit secret from which further keys and generators are derived. None of them reveals it."""

    secret: bytes = field(repr=False)

    @classmethod
    def fresh(cls) -> Key:
        """Draw a new key from the operating system."""
        return cls(secrets.token_bytes(KEY_BYTES))

    @classmethod
    def of_checkpoint(cls, source: ModelSource) -> Key:
        """Derive a key from a checkpoint's files. It is the same on every machine, device and dtype.

        It can't be computed from `source.digest`, which records publish.
        """
        base = cls.of_checkpoint(source.adapter_base) if source.adapter_base else cls(bytes(KEY_BYTES))
        return base.branch("checkpoint", source.file_digests())

    def branch(self, *names: object) -> Key:
        """Derive an independent key for each different list of JSON values."""
        return Key(self._derive(KEY_BYTES, "branch", names))

    def generator(self, device: torch.device | str = "cpu") -> torch.Generator:
        return self.fill(torch.Generator(device))

    def fill(self, generator: torch.Generator) -> torch.Generator:
        """Set a generator's whole state from this key. On a CPU, `manual_seed` would keep only 32 bits.

        Later draws can still be predicted from earlier ones, unless they are made under a `CipherMode`.
        `initial_seed()` returns 63 other bits derived from the key, which reveal nothing of a CPU generator's draws.
        """
        drawn = self._derive(16 + 4 * _WORDS, "generator")
        seed, offset = np.frombuffer(drawn, "<u8", 2).tolist()
        generator.manual_seed(seed >> 1)
        if generator.device.type == "cpu":
            state = generator.get_state()
            state.numpy().view(np.uint64)[_TWISTER] = np.frombuffer(drawn, "<u4", offset=16)
            generator.set_state(state)
        elif generator.device.type == "cuda":  # Philox's whole state is its seed and an offset, a multiple of 4.
            generator.set_offset(offset >> 3 << 2)
        return generator

    @contextmanager
    def in_global_generators(self) -> Iterator[None]:
        """Seed the global generators of torch, numpy and Python from this key, and restore them after the block.

        It doesn't touch a GPU, whose driver may not work.
        """
        pythons, numpys, torchs = random.getstate(), np.random.get_state(), torch.get_rng_state()
        try:
            self.branch("torch").fill(torch.default_generator)
            random.seed(self.branch("python").secret)
            np.random.seed(np.frombuffer(self.branch("numpy").secret, "<u4"))
            yield
        finally:
            random.setstate(pythons)
            np.random.set_state(numpys)
            torch.set_rng_state(torchs)

    def _derive(self, size: int, *names: object) -> bytes:
        return hashlib.shake_256(self.secret + json.dumps(names, sort_keys=True).encode()).digest(size)
