"""A cache of the served model's activations, in memory and on disk. What doesn't fit is recomputed, free of charge."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from bench.common import distributed
from bench.common.tensor_files import read_tensors, write_tensors
from bench.models.device_policy import policy_for

DISK_BYTES = 8 * 2**30
"""The most that the cache writes to disk. It also takes no more than a quarter of the free space."""


class ActivationCache:
    """Keeps the latest activations in the device's memory, and others for later epochs and resumed runs.

    Only tensors that are in the host's memory are written to `folder`. A CPU writes activations far faster than it
    computes them, but a GPU computes them again in about the time that writing and reading would take.
    """

    def __init__(self, device: torch.device, folder: Path | None = None) -> None:
        # A run that resumes on another device finds none of the first one's files.
        self._folder, self._suffix = folder, f".{device.type}.safetensors"
        self._recent_bytes = policy_for(device).recent_answer_bytes
        self._recent: dict[str, list[Tensor]] = {}
        self._kept: dict[str, list[Tensor]] = {}
        self._memory_room = self._disk_room = 0.0
        self._writing = True
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            used = sum(file.stat().st_size for file in folder.iterdir())
            most = min(DISK_BYTES, (shutil.disk_usage(folder).free + used) / 4)
            self._disk_room = most / distributed.world_size() - used

    def get(self, key: str, compute: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Return the tensors that are cached under `key`, or else compute and cache them."""
        if key in self._kept:
            return self._kept[key]
        if key in self._recent:
            tensors = self._recent[key] = self._recent.pop(key)
            return tensors
        tensors = self._recent[key] = self._load(key, compute)
        # An epoch reads every answer once, so nothing is gained by dropping a kept one for a newer one.
        if _size(tensors) <= self._memory_room:
            self._kept[key] = tensors
            self._memory_room -= _size(tensors)
        held = sum(map(_size, self._recent.values()))
        while len(self._recent) > 2 and held > self._recent_bytes:
            held -= _size(self._recent.pop(next(iter(self._recent))))
        return tensors

    @contextmanager
    def during_stage(self, reused: bool, memory: float) -> Iterator[None]:
        """Within the block, write answers only if they will be `reused`, and keep `memory` bytes more of them."""
        # Ranks compute an answer together, so they must agree on which ones they have.
        self._writing, self._memory_room = reused, min(distributed.all_gather(memory))
        try:
            yield
        finally:
            self._writing = True
            self.release()

    def release(self) -> None:
        """Free the memory that `during_stage` allowed."""
        self._kept, self._memory_room = {}, 0

    def drop_recent(self) -> None:
        """Free the latest activations. Two of them are kept whatever their size, and may fill much of a GPU."""
        self._recent.clear()

    def _load(self, key: str, compute: Callable[[], list[Tensor]]) -> list[Tensor]:
        if self._folder is None:
            return compute()
        path = self._folder / f"{key}{self._suffix}"
        stored = read_tensors(path)
        if all(distributed.all_gather(stored is not None)):
            return list(stored)
        tensors = compute()
        # Generated tokens are small and dear, so a resumed run gains by them even in a stage of one epoch.
        wanted = self._writing or not any(tensor.is_floating_point() for tensor in tensors)
        if wanted and all(tensor.is_cpu for tensor in tensors) and _size(tensors) <= self._disk_room:
            try:
                write_tensors(path, tensors)
                self._disk_room -= _size(tensors)
            except OSError:
                self._disk_room = 0
        return tensors


def _size(tensors: list[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
