"""Checkpoints, from which a stopped attack resumes.

The attack is run again from its start, and asks its queries as before. A step that was taken already is not
computed: the journal gives its loss, and moves the meter and the generators on as that step did.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from bench import distributed
from bench.errors import NotReplayable
from bench.tensor_files import read_tensors, write_tensors
from bench.training.interruption import Interruption

if TYPE_CHECKING:
    from bench.api.target import Target
    from bench.training.learner import Learner

T = TypeVar("T")
log = logging.getLogger(__name__)

INTERVAL = 40.0
WRITING_SHARE = 0.1
"""Checkpoints are `INTERVAL` seconds apart, unless writing them would then take over this share of the time."""
CHEAP = 10.0
"""Finished stages that took this many seconds in all are run again rather than saved."""


class Keeper(Protocol):
    """Whoever watches the attack, and has notes of their own to save with each checkpoint."""

    def notes(self) -> Any: ...

    def resume(self, notes: Any) -> None: ...


def afresh_if_need_be(folder: Path, attempt: Callable[[], T]) -> T:
    try:
        return attempt()
    except NotReplayable:
        log.warning("The attack can't be replayed up to where it was stopped, so it starts afresh.")
        for file in folder.glob(f"stage-*.rank-{distributed.number()}.*"):
            file.unlink()
        return attempt()


class Journal:
    def __init__(self, folder: Path | None = None, keeper: Keeper | None = None) -> None:
        """With no folder, nothing is saved."""
        self.folder, self.keeper = folder, keeper
        self.unsaved = self.writing = 0.0
        self.saved_at = time.monotonic()
        self._stages = self._slot = 0

    def open(self, target: Target, learner: Learner) -> Page:
        self._stages += 1
        return Page(self, self._read() if self.folder else None, target, learner)

    def write(self, state: dict[str, Any]) -> None:
        """Ranks take two files in turn, since a kill may find one of them done and another not."""
        started, self._slot = time.monotonic(), (self._slot + 1) % min(distributed.count(), 2)
        try:
            write_tensors(self._path(self._slot), {**state, "notes": self.keeper and self.keeper.notes()})
        except (OSError, TypeError) as error:
            log.warning("No checkpoint could be saved (%s). Training goes on, and would be lost if stopped.", error)
        self.saved_at = time.monotonic()
        self.writing = self.saved_at - started

    def _read(self) -> dict[str, Any] | None:
        """The stage's latest checkpoint that all ranks have."""
        slots = {slot: saved for slot in (0, 1) if (saved := read_tensors(self._path(slot)))}
        marks = {(len(saved["steps"]), saved["next"] is None): slot for slot, saved in slots.items()}
        if not (common := set.intersection(*distributed.everyones(set(marks)))):
            return None
        self._slot = marks[max(common)]
        return slots[self._slot]

    def _path(self, slot: int) -> Path:
        assert self.folder
        return self.folder / f"stage-{self._stages}.rank-{distributed.number()}.{slot}.safetensors"


class Page:
    """One stage's steps: first those that are replayed, then new ones."""

    def __init__(self, journal: Journal, saved: dict[str, Any] | None, target: Target, learner: Learner) -> None:
        self._journal, self._saved, self._target, self._learner = journal, saved, target, learner
        self._steps: list[dict[str, Any]] = saved["steps"] if saved else []
        self._replayed = self._on_file = len(self._steps)
        self._done, self._finished = 0, saved is not None and saved["next"] is None
        self._before: dict[str, Any] = {}
        self._opened = time.monotonic()
        self.interruption = Interruption(enabled=journal.folder is not None)
        if saved:
            learner.await_checkpoint()
            self._hand_notes()

    @property
    def replaying(self) -> bool:
        return self._done < self._replayed

    def replay(self) -> float | None:
        """The step's loss, or None if it had nothing to learn from."""
        assert self._saved
        step = self._steps[self._done]
        if step["spent"] != self._target.meter.flops:
            raise NotReplayable
        self._target._restore(step["changed"])
        self._done += 1
        if not self.replaying:
            self._learner.restore(self._saved.pop("learner"))
            self._opened = self._journal.saved_at = time.monotonic()
            self._hand_notes()  # Again, so that the replay's time doesn't count.
            log.info("Resumed a stage after its step %d.", self._done)
        return step["loss"]

    def begin(self) -> None:
        self._before = self._target._state()

    def undo(self) -> None:
        self._target._restore(self._before)

    def between_passes(self, first_loss: float) -> None:
        """Checkpoints are taken inside a step, so that the loss of its first pass can vouch for a replay."""
        if self._saved:
            expected, self._saved = self._saved["next"], None
            # After a finished stage there may be a last step, which the budget cuts short again.
            if expected is not None and not math.isclose(first_loss, expected, rel_tol=1e-3, abs_tol=1e-6):
                raise NotReplayable
        journal = self._journal
        if journal.folder is None:
            return
        due = time.monotonic() - journal.saved_at >= max(INTERVAL, journal.writing / WRITING_SHARE)
        dues, signals = zip(*distributed.everyones((due, self.interruption.signal)), strict=True)
        if (any(dues) or any(signals)) and self._done > self._on_file and math.isfinite(first_loss):
            self._save(first_loss)
        if any(signals):
            self.interruption.stop(max(signals))

    def end(self, loss: float | None) -> None:
        if self._finished:
            raise NotReplayable
        changed = {key: value for key, value in self._target._state().items() if value != self._before[key]}
        self._steps.append({"loss": loss, "spent": self._before["flops"], "changed": changed})
        self._done += 1

    def close(self) -> None:
        """A step that the budget or an error cut short is not in the journal, so a replay meets the same end."""
        if self.replaying:
            raise NotReplayable
        journal, seconds = self._journal, time.monotonic() - self._opened
        if journal.folder is None or self._done == self._on_file:
            return
        if any(distributed.everyones(journal.unsaved + seconds >= CHEAP or self.interruption.signal)):
            self._save(None)
        else:
            journal.unsaved += seconds

    def _save(self, following: float | None) -> None:
        state = self._learner.state(finished=following is None)
        self._journal.write({"steps": self._steps, "next": following, "learner": state})
        self._on_file = self._done

    def _hand_notes(self) -> None:
        if self._saved and self._journal.keeper:
            self._journal.keeper.resume(self._saved["notes"])
