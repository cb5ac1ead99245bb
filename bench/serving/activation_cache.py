"""A bounded store of passes through the served model. What it can't hold is computed again, free of charge."""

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
"""Or a quarter of the disk's free space, if that is less."""


class ActivationCache:
    """The latest stay in memory. With a folder, others last for later epochs, and for a run that resumes."""

    def __init__(self, device: torch.device, folder: Path | None = None) -> None:
        self._device, self._folder = device, folder
        self._latest: dict[str, list[Tensor]] = {}
        self._room = 0.0
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            used = sum(file.stat().st_size for file in folder.iterdir())
            self._room = min(DISK_BYTES, (shutil.disk_usage(folder).free + used) / 4) / distributed.world_size() - used

    def get(self, key: str, compute: Callable[[], list[Tensor]]) -> list[Tensor]:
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
