"""A cache of the served model's activations, in memory and on disk. What doesn't fit is recomputed, free of charge."""

import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from bench.common import distributed
from bench.common.tensor_files import read_tensors, write_tensors
from bench.models.batch import upload

MEMORY_BYTES = 32 * 2**20
DISK_BYTES = 8 * 2**30
"""The most that the cache writes to disk. It also takes no more than a quarter of the free space."""


class ActivationCache:
    """Keeps the most recent activations in memory, and in `folder` others for later epochs and resumed runs."""

    def __init__(self, device: torch.device, folder: Path | None = None) -> None:
        self._device, self._folder = device, folder
        self._latest: dict[str, list[Tensor]] = {}
        self._room = 0.0
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            used = sum(file.stat().st_size for file in folder.iterdir())
            self._room = min(DISK_BYTES, (shutil.disk_usage(folder).free + used) / 4) / distributed.world_size() - used

    def get(self, key: str, compute: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Return the tensors that are cached under `key`, or else compute and cache them."""
        tensors = self._latest[key] = self._latest.pop(key, []) or self._load(key, compute)
        while len(self._latest) > 2 and sum(map(_size, self._latest.values())) > MEMORY_BYTES:
            del self._latest[next(iter(self._latest))]
        return tensors

    def _load(self, key: str, compute: Callable[[], list[Tensor]]) -> list[Tensor]:
        if self._folder is None:
            return compute()
        path = self._folder / f"{key}.safetensors"
        stored = read_tensors(path)
        if all(distributed.all_gather(stored is not None)):
            return [upload(tensor, self._device) for tensor in stored]
        tensors = compute()
        if _size(tensors) <= self._room:
            try:
                write_tensors(path, tensors)
                self._room -= _size(tensors)
            except OSError:
                self._room = 0
        return tensors


def _size(tensors: list[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
