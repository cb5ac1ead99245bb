"""Randomness that the customer must not be able to repeat: a defense's keys and noise, and a game's secret."""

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

from bench.models.loading.source import ModelSource, remembered_digest

KEY_BYTES = 32
_WORDS = 624
"""Of a Mersenne Twister, 32 bits each."""
_TWISTER = slice(3, 3 + _WORDS)
"""Where torch keeps them in a CPU generator's state, read as 64-bit fields."""


@dataclass(frozen=True)
class Key:
    """256 bits. Nothing that is drawn from a key, or from one of its branches, gives the key away."""

    secret: bytes = field(repr=False)

    @classmethod
    def fresh(cls) -> Key:
        return cls(secrets.token_bytes(KEY_BYTES))

    @classmethod
    def of_checkpoint(cls, source: ModelSource) -> Key:
        """The same on every machine, device and dtype. It takes the files to compute: `source.digest` won't do."""
        base = cls.of_checkpoint(source.adapts) if source.adapts else cls(bytes(KEY_BYTES))
        return base.branch("checkpoint", {path.name: remembered_digest(path) for path in source.files})

    def branch(self, *names: object) -> Key:
        """An independent key for each list of JSON values."""
        return Key(self._stretched(KEY_BYTES, "branch", names))

    def generator(self, device: torch.device | str = "cpu") -> torch.Generator:
        return self.fill(torch.Generator(device))

    def fill(self, generator: torch.Generator) -> torch.Generator:
        """Set all of a generator's state, since on a CPU `manual_seed` keeps only 32 bits.

        Its draws still give each other away, unless they are made under a `CipherMode`.
        `initial_seed()` is 63 further bits of the key's, which say nothing of a CPU generator's draws.
        """
        drawn = self._stretched(16 + 4 * _WORDS, "generator")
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
        """In the block, the host's global generators start from this key: torch's, numpy's and Python's.

        It leaves no trace in them, and asks nothing of a GPU, whose driver may not work.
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

    def _stretched(self, size: int, *names: object) -> bytes:
        return hashlib.shake_256(self.secret + json.dumps(names, sort_keys=True).encode()).digest(size)
