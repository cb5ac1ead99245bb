"""The files in which an attack's stages are saved. training/checkpoints.py writes and replays them."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeVar

from bench.common import distributed
from bench.common.errors import NotReplayable
from bench.common.tensor_files import read_tensors, write_tensors

T = TypeVar("T")
log = logging.getLogger(__name__)


class MonitorState(Protocol):
    """Whoever watches the attack, and has notes of their own to save with each checkpoint."""

    def notes(self) -> Any: ...

    def resume(self, notes: Any) -> None: ...


def restart_if_not_replayable(folder: Path, attempt: Callable[[], T]) -> T:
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
    def __init__(self, folder: Path | None = None, monitor: MonitorState | None = None) -> None:
        """With no folder, nothing is saved."""
        self.folder, self.monitor = folder, monitor
        self.unsaved = self.writing = 0.0
        self.saved_at = time.monotonic()
        self._stages = self._slot = 0

    def next_stage(self) -> dict[str, Any] | None:
        """Begin a stage. Returns its checkpoint, if a stopped run left one."""
        self._stages += 1
        return self._read() if self.folder else None

    def write(self, state: dict[str, Any]) -> None:
        """Processes take two files in turn, since a kill may find one of them done and another not."""
        started, self._slot = time.monotonic(), (self._slot + 1) % min(distributed.world_size(), 2)
        try:
            write_tensors(self._path(self._slot), {**state, "notes": self.monitor and self.monitor.notes()})
        except (OSError, TypeError) as error:
            log.warning("No checkpoint could be saved (%s). Training goes on, and would be lost if stopped.", error)
        self.saved_at = time.monotonic()
        self.writing = self.saved_at - started

    def _read(self) -> dict[str, Any] | None:
        """The stage's latest checkpoint that all processes have."""
        slots = {slot: saved for slot in (0, 1) if (saved := read_tensors(self._path(slot)))}
        marks = {(len(saved["steps"]), saved["next"] is None): slot for slot, saved in slots.items()}
        if not (common := set.intersection(*distributed.all_gather(set(marks)))):
            return None
        self._slot = marks[max(common)]
        return slots[self._slot]

    def _path(self, slot: int) -> Path:
        assert self.folder
        return self.folder / f"stage-{self._stages}.process-{distributed.rank()}.{slot}.safetensors"
