"""Saving a training stage's progress, and replaying it when a stopped attack resumes.

A resumed attack runs again from its start, and makes the same queries. A step that was already taken is not computed:
the checkpoint gives its loss, and the state in which it left the meter and the generators.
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
"""Finished stages are not saved until they have taken this many seconds in all, since rerunning them is cheap."""


class StageCheckpoint:
    """Replays the saved steps of one training stage, and then records and saves its new steps."""

    def __init__(self, session: Session, learner: Learner) -> None:
        checkpoints, saved = session.checkpoints, session.checkpoints.next_stage()
        self._checkpoints, self._saved, self._session, self._learner = checkpoints, saved, session, learner
        self._steps: list[dict[str, Any]] = saved["steps"] if saved else []
        self._replayed = self._saved_steps = len(self._steps)
        self._done, self._finished = 0, saved is not None and saved["next"] is None
        self._before: dict[str, Any] = {}
        self._opened = time.monotonic()
        self.interruption = Interruption(enabled=checkpoints.folder is not None)
        if saved:
            learner.await_checkpoint()
            self._restore_monitor()

    @property
    def replaying(self) -> bool:
        return self._done < self._replayed

    def replay(self) -> float | None:
        """Replay the next saved step. Return its loss, or None if it had no tokens to learn from."""
        assert self._saved
        step = self._steps[self._done]
        if step["spent"] != self._session.meter.flops:
            raise NotReplayable
        self._session.restore(step["changed"])
        self._done += 1
        if not self.replaying:
            self._learner.restore(self._saved.pop("learner"))
            self._opened = self._checkpoints.saved_at = time.monotonic()
            self._restore_monitor()  # Doing this again keeps the replay's time from counting.
            log.info("Resumed a stage after its step %d.", self._done)
        return step["loss"]

    def begin(self) -> None:
        """Note the session's state before a new step."""
        self._before = self._session.state()

    def undo(self) -> None:
        """Restore the session to its state at `begin`, so that the step can be tried again."""
        self._session.restore(self._before)

    def between_passes(self, first_loss: Tensor) -> None:
        """After a microbatch, save a checkpoint if one is due, and stop if the run was interrupted.

        The checkpoint holds the loss of this step's first microbatch. A resumed run must reproduce that loss, which
        shows that its replay was right.
        """
        if self._saved:
            expected, self._saved = self._saved["next"], None
            # After a finished stage there may be a last step, which the budget cuts short again.
            if expected is not None and not math.isclose(first_loss.item(), expected, rel_tol=1e-3, abs_tol=1e-6):
                raise NotReplayable
        checkpoints = self._checkpoints
        if checkpoints.folder is None:
            return
        due = time.monotonic() - checkpoints.saved_at >= max(INTERVAL, checkpoints.write_seconds / WRITING_SHARE)
        dues, signals = zip(*distributed.all_gather((due, self.interruption.signal)), strict=True)
        if (any(dues) or any(signals)) and self._done > self._saved_steps and first_loss.isfinite():
            self._save(first_loss.item())
        if any(signals):
            self.interruption.stop(max(signals))

    def end(self, loss: float | None) -> None:
        """Record a finished step's loss, and how the step changed the session."""
        if self._finished:
            raise NotReplayable
        changed = {key: value for key, value in self._session.state().items() if value != self._before[key]}
        self._steps.append({"loss": loss, "spent": self._before["flops"], "changed": changed})
        self._done += 1

    def close(self) -> None:
        """Save the finished stage, unless it is cheap to run again.

        A step that the budget or an error cut short is not saved, so a resumed run ends in the same way.
        """
        if self.replaying:
            raise NotReplayable
        checkpoints, seconds = self._checkpoints, time.monotonic() - self._opened
        if checkpoints.folder is None or self._done == self._saved_steps:
            return
        if any(distributed.all_gather(checkpoints.unsaved_seconds + seconds >= CHEAP or self.interruption.signal)):
            self._save(None)
        else:
            checkpoints.unsaved_seconds += seconds

    def _save(self, next_loss: float | None) -> None:
        state = self._learner.state(finished=next_loss is None)
        self._checkpoints.write({"steps": self._steps, "next": next_loss, "learner": state})
        distributed.barrier()  # A rank that stopped now would make the launcher end those that are still writing.
        self._saved_steps = self._done

    def _restore_monitor(self) -> None:
        if self._saved and self._checkpoints.monitor:
            self._checkpoints.monitor.resume(self._saved["notes"])
