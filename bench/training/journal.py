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
from typing import TYPE_CHECKING, Any

from bench import ranks
from bench.models.tensor_files import read_tensors, write_tensors
from bench.training.interruption import Interruption

if TYPE_CHECKING:
    from bench.api.target import Target
    from bench.training.learner import Learner

log = logging.getLogger(__name__)

INTERVAL = 40.0
WRITING_SHARE = 0.1
"""Checkpoints are `INTERVAL` seconds apart, unless writing them would then take over this share of the time."""
CHEAP = 10.0
"""Finished stages that took this many seconds in all are run again rather than saved."""


class NotReplayable(BaseException):
    """The attack did something else than before it was stopped. An attack that catches errors must let this pass."""


class Journal:
    def __init__(self, folder: Path | None = None, notes: Callable[[], Any] = lambda: None) -> None:
        """Each checkpoint also holds what `notes` gives at the time. With no folder, nothing is saved."""
        self.folder, self.notes = folder, notes
        self.unsaved = self.writing = 0.0
        self.saved_at = time.monotonic()
        self._stages = 0

    def earlier_notes(self) -> Any:
        return ranks.firsts(self.folder and read_tensors(self._path("notes")))

    def open(self, target: Target, learner: Learner) -> Page:
        self._stages += 1
        return Page(self, f"stage-{self._stages}", target, learner)

    def read(self, name: str) -> dict[str, Any] | None:
        saved = read_tensors(self._path(name)) if self.folder else None
        alike = len(set(ranks.everyones(saved and (len(saved["steps"]), saved["next"] is None)))) == 1
        return saved if alike else None

    def write(self, name: str, state: dict[str, Any]) -> None:
        started = time.monotonic()
        try:
            write_tensors(self._path("notes"), self.notes())  # First, so that they are never behind the weights.
            write_tensors(self._path(name), state)
        except (OSError, TypeError) as error:
            log.warning("No checkpoint could be saved (%s). Training goes on, and would be lost if stopped.", error)
        self.saved_at = time.monotonic()
        self.writing = self.saved_at - started

    def _path(self, name: str) -> Path:
        assert self.folder
        return self.folder / f"{name}.{ranks.number()}.safetensors"


class Page:
    """One stage's steps: first those that are replayed, then new ones."""

    def __init__(self, journal: Journal, name: str, target: Target, learner: Learner) -> None:
        self._journal, self._name, self._target, self._learner = journal, name, target, learner
        self._saved = journal.read(name)
        self._steps: list[dict[str, Any]] = self._saved["steps"] if self._saved else []
        self._on_file, self._done = len(self._steps), 0
        self._before: dict[str, Any] = {}
        self._opened = time.monotonic()
        self.interruption = Interruption(enabled=journal.folder is not None)

    @property
    def replaying(self) -> bool:
        return self._done < self._on_file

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
            log.info("Resumed a stage after its step %d.", self._done)
        return step["loss"]

    def begin(self) -> None:
        self._before = self._target._state()

    def undo(self) -> None:
        self._target._restore(self._before)

    def before_update(self, loss: float) -> None:
        """A checkpoint is taken here, so that the loss of the step that follows it can vouch for a replay."""
        if self._saved:
            expected, self._saved = self._saved["next"], None
            if expected is None or not math.isclose(loss, expected, rel_tol=1e-3, abs_tol=1e-6):
                raise NotReplayable
        journal = self._journal
        if journal.folder is None:
            return
        due = time.monotonic() - journal.saved_at >= max(INTERVAL, journal.writing / WRITING_SHARE)
        dues, signals = zip(*ranks.everyones((due, self.interruption.signal)), strict=True)
        if any(dues) or any(signals):
            self._save(loss)
        if any(signals):
            self.interruption.stop(max(signals))

    def end(self, loss: float | None) -> None:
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
        if any(ranks.everyones(journal.unsaved + seconds >= CHEAP or self.interruption.signal)):
            self._save(None)
        else:
            journal.unsaved += seconds

    def _save(self, following: float | None) -> None:
        if self._steps:
            state = self._learner.state(finished=following is None)
            self._journal.write(self._name, {"steps": self._steps, "next": following, "learner": state})
