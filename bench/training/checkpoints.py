"""Checkpoints, from which a stopped attack resumes.

The attack is run again from its start, and asks its queries as before. A step that was taken already is not
computed: the journal gives its loss, and moves the meter and the generators on as that step did.
"""

from __future__ import annotations

import logging
import math
import time
from typing import Any

from torch import Tensor

from bench.common import distributed
from bench.common.errors import NotReplayable
from bench.training.interruption import Interruption
from bench.training.learner import Learner
from bench.training.session import Session

log = logging.getLogger(__name__)

INTERVAL = 40.0
WRITING_SHARE = 0.1
"""Checkpoints are `INTERVAL` seconds apart, unless writing them would then take over this share of the time."""
CHEAP = 10.0
"""Finished stages that took this many seconds in all are run again rather than saved."""


class StageCheckpoint:
    """One stage's steps: first those that are replayed, then new ones."""

    def __init__(self, session: Session, learner: Learner) -> None:
        checkpoints, saved = session.checkpoints, session.checkpoints.next_stage()
        self._checkpoints, self._saved, self._session, self._learner = checkpoints, saved, session, learner
        self._steps: list[dict[str, Any]] = saved["steps"] if saved else []
        self._replayed = self._on_file = len(self._steps)
        self._done, self._finished = 0, saved is not None and saved["next"] is None
        self._before: dict[str, Any] = {}
        self._opened = time.monotonic()
        self.interruption = Interruption(enabled=checkpoints.folder is not None)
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
        if step["spent"] != self._session.meter.flops:
            raise NotReplayable
        self._session.restore(step["changed"])
        self._done += 1
        if not self.replaying:
            self._learner.restore(self._saved.pop("learner"))
            self._opened = self._checkpoints.saved_at = time.monotonic()
            self._hand_notes()  # Again, so that the replay's time doesn't count.
            log.info("Resumed a stage after its step %d.", self._done)
        return step["loss"]

    def begin(self) -> None:
        self._before = self._session.state()

    def undo(self) -> None:
        self._session.restore(self._before)

    def between_passes(self, first_loss: Tensor) -> None:
        """Checkpoints are taken inside a step, so that the loss of its first pass can vouch for a replay."""
        if self._saved:
            expected, self._saved = self._saved["next"], None
            # After a finished stage there may be a last step, which the budget cuts short again.
            if expected is not None and not math.isclose(first_loss.item(), expected, rel_tol=1e-3, abs_tol=1e-6):
                raise NotReplayable
        checkpoints = self._checkpoints
        if checkpoints.folder is None:
            return
        due = time.monotonic() - checkpoints.saved_at >= max(INTERVAL, checkpoints.writing / WRITING_SHARE)
        dues, signals = zip(*distributed.all_gather((due, self.interruption.signal)), strict=True)
        if (any(dues) or any(signals)) and self._done > self._on_file and first_loss.isfinite():
            self._save(first_loss.item())
        if any(signals):
            self.interruption.stop(max(signals))

    def end(self, loss: float | None) -> None:
        if self._finished:
            raise NotReplayable
        changed = {key: value for key, value in self._session.state().items() if value != self._before[key]}
        self._steps.append({"loss": loss, "spent": self._before["flops"], "changed": changed})
        self._done += 1

    def close(self) -> None:
        """A step that the budget or an error cut short is not in the journal, so a replay meets the same end."""
        if self.replaying:
            raise NotReplayable
        checkpoints, seconds = self._checkpoints, time.monotonic() - self._opened
        if checkpoints.folder is None or self._done == self._on_file:
            return
        if any(distributed.all_gather(checkpoints.unsaved + seconds >= CHEAP or self.interruption.signal)):
            self._save(None)
        else:
            checkpoints.unsaved += seconds

    def _save(self, following: float | None) -> None:
        state = self._learner.state(finished=following is None)
        self._checkpoints.write({"steps": self._steps, "next": following, "learner": state})
        self._on_file = self._done

    def _hand_notes(self) -> None:
        if self._saved and self._checkpoints.monitor:
            self._checkpoints.monitor.resume(self._saved["notes"])
