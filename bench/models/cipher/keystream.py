"""Random numbers from AES-256 in counter mode, of which none can be predicted from any others."""

from __future__ import annotations

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray


class Keystream:
    """The counter starts at 0, so each stream needs a key of its own."""

    def __init__(self, key: bytes) -> None:
        self._encryptor = Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()

    def words(self, count: int) -> NDArray[np.uint64]:
        """The stream's next `count` words of 64 bits."""
        return np.frombuffer(self._encryptor.update(bytes(8 * count)), "<u8")

    def uniform(self, count: int) -> NDArray[np.float64]:
        """Uniform between 0 and 1. Neither end is drawn, so every quantile function gives a finite value."""
        values = (self.words(count) >> np.uint64(12)).view(np.int64).astype(np.float64)
        values += 0.5
        values *= 2.0**-52
        return values

    def integers(self, low: int, high: int, count: int) -> NDArray[np.int64]:
        """Uniform from `low` to `high`, both included. Values past the end are drawn again, so none is favoured."""
        bits = np.uint64(2 ** (high - low).bit_length() - 1)
        values = self.words(count) & bits
        while len(past := np.flatnonzero(values > np.uint64(high - low))):
            values[past] = self.words(len(past)) & bits
        return (values + np.uint64(low % 2**64)).view(np.int64)
