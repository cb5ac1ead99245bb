"""Reading and writing the checkpoint files of an attack's training stages."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from bench.common import distributed
from bench.common.errors import NotReplayable
from bench.common.tensor_files import read_tensors, write_tensors
from bench.models.device_policy import policy_for

T = TypeVar("T")
log = logging.getLogger(__name__)


class MonitorState(Protocol):
    """A training monitor whose own state is saved with each checkpoint, and restored from it."""

    def notes(self) -> Any: ...

    def resume(self, notes: Any) -> None: ...


def restart_if_not_replayable(folder: Path, attempt: Callable[[], T]) -> T:
    """Call `attempt`. If it can't resume from the checkpoints in `folder`, delete them and call it again."""
    try:
        return attempt()
    except NotReplayable:
        discard_checkpoints(folder)
        return attempt()


def discard_checkpoints(folder: Path) -> None:
    """Delete this rank's checkpoints, after a replay from them has failed."""
    log.warning("The attack can't be replayed up to where it was stopped, so it starts afresh.")
    for file in folder.glob(f"stage-*.process-{distributed.rank()}.*"):
        file.unlink()


class CheckpointStore:
    """The checkpoint files of one attack, numbered by stage and rank. With no folder, nothing is saved."""

    def __init__(self, folder: Path | None = None, monitor: MonitorState | None = None) -> None:
        self.folder, self.monitor = folder, monitor
        self.unsaved_seconds = self.write_seconds = 0.0
        self.saved_at = time.monotonic()
        self._stages = self._slot = 0
        self._writing: Future[None] | None = None

    def next_stage(self) -> dict[str, Any] | None:
        """Begin a stage. Returns its checkpoint, if a stopped run left one."""
        self._stages += 1
        return self._read() if self.folder else None

    def write(self, state: dict[str, Any], device: torch.device) -> None:
        """Write a checkpoint, alternating between two files so that all ranks always share a complete one.

        On a GPU, this only queues the copies to the host, and a thread writes the file. A CPU writes it at once, which
        needs no second copy of the tensors.
        """
        self.wait()
        distributed.barrier()  # No rank may replace the older file before every rank has the newer one.
        started, self._slot = time.monotonic(), (self._slot + 1) % min(distributed.world_size(), 2)
        state, path = {**state, "notes": self.monitor and self.monitor.notes()}, self._path(self._slot)
        if policy_for(device).accelerator:
            steps = list(state.pop("steps"))  # They hold no tensor, and a long run has too many to search.
            state = {**tree_map_only(Tensor, _copy_to_host, state), "steps": steps}
            copied = torch.get_device_module(device).Event()
            copied.record(torch.get_device_module(device).current_stream(device))
            thread = ThreadPoolExecutor(1)
            self._writing = thread.submit(self._write, path, state, started, copied.synchronize)
            thread.shutdown(wait=False)
        else:
            self._write(path, state, started, lambda: None)

    @property
    def busy(self) -> bool:
        """Whether a checkpoint is still being written."""
        return self._writing is not None and not self._writing.done()

    def wait(self) -> None:
        """Wait until the last checkpoint has been written."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, path: Path, state: dict[str, Any], started: float, wait_for_copies: Callable[[], None]) -> None:
        wait_for_copies()
        try:
            write_tensors(path, state)
        except (OSError, TypeError) as error:
            log.warning("No checkpoint could be saved (%s). Training goes on, and would be lost if stopped.", error)
        self.saved_at = time.monotonic()
        self.write_seconds = self.saved_at - started

    def _read(self) -> dict[str, Any] | None:
        """Read the stage's latest checkpoint that all ranks have."""
        slots = {slot: saved for slot in (0, 1) if (saved := read_tensors(self._path(slot)))}
        marks = {(len(saved["steps"]), saved["next"] is None): slot for slot, saved in slots.items()}
        if not (common := set.intersection(*distributed.all_gather(set(marks)))):
            return None
        self._slot = marks[max(common)]
        return slots[self._slot]

    def _path(self, slot: int) -> Path:
        assert self.folder
        return self.folder / f"stage-{self._stages}.process-{distributed.rank()}.{slot}.safetensors"


def _copy_to_host(tensor: Tensor) -> Tensor:
    """Queue a copy of the tensor to the host. Later work on the device follows the copy, and so can't change it."""
    try:
        host = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
    except RuntimeError:  # There is too little memory that can be pinned, so this copy blocks.
        host = torch.empty_like(tensor, device="cpu")
    return host.copy_(tensor.detach(), non_blocking=True)
