"""Random numbers from AES-256 in counter mode, of which none can be predicted from any others."""

from __future__ import annotations

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray


class Keystream:
    """A stream of random numbers from one AES key. The counter starts at 0, so never use a key twice."""

    def __init__(self, key: bytes) -> None:
        self._encryptor = Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()

    def words(self, count: int) -> NDArray[np.uint64]:
        """Return the stream's next `count` 64-bit words."""
        return np.frombuffer(self._encryptor.update(bytes(8 * count)), "<u8")

    def uniform(self, count: int) -> NDArray[np.float64]:
        """Draw uniform values strictly between 0 and 1, so that every quantile function gives a finite result."""
        values = (self.words(count) >> np.uint64(12)).view(np.int64).astype(np.float64)
        values += 0.5
        values *= 2.0**-52
        return values

    def integers(self, low: int, high: int, count: int) -> NDArray[np.int64]:
        """Draw uniform integers from `low` to `high` inclusive, by rejection sampling."""
        bits = np.uint64(2 ** (high - low).bit_length() - 1)
        values = self.words(count) & bits
        while len(past := np.flatnonzero(values > np.uint64(high - low))):
            values[past] = self.words(len(past)) & bits
        return (values + np.uint64(low % 2**64)).view(np.int64)
