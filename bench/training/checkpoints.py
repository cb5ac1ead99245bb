"""Saving a training stage's progress, and replaying it when a stopped attack resumes.

A resumed attack runs again from its start, and makes the same queries. A step that was already taken is not computed:
the checkpoint gives its loss, and the state in which it left the meter and the generators.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from torch import Tensor

from bench.common import distributed
from bench.common.errors import NotReplayable
from bench.models.device_policy import policy_for
from bench.training.interruption import Interruption
from bench.training.learner import Learner
from bench.training.session import Session

log = logging.getLogger(__name__)

INTERVAL = 40.0
WRITING_SHARE = 0.1
"""Checkpoints are `INTERVAL` seconds apart, unless writing them would then take over this share of the time."""
CHEAP = 10.0
"""Finished stages are not saved until they have taken this many seconds in all, since rerunning them is cheap."""
WRITTEN_PER_SECOND = 1e8
"""How many trained numbers are assumed to be saved in a second, with AdamW's moments, until a write has been timed."""
COMPARED_LOSSES = 256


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
        self._interruption = Interruption(enabled=checkpoints.folder is not None)
        checkpoints.write_seconds = sum(learner.sizes.values()) / WRITTEN_PER_SECOND
        if saved:
            learner.await_checkpoint()
            self._restore_monitor()

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Delay Ctrl-C and SIGTERM within the block until a checkpoint is saved, and finish writing at its end."""
        with self._interruption:
            try:
                yield
            finally:
                self._checkpoints.wait()

    @property
    def replaying(self) -> bool:
        return self._done < self._replayed

    def replay(self) -> float | None:
        """Replay the next saved step. Return its loss, or None if it had no tokens to learn from."""
        assert self._saved
        self._session.oracle.end_round()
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
        self._session.oracle.end_round()
        self._before = self._session.state()

    def undo(self) -> None:
        """Restore the session to its state at `begin`, so that the step can be tried again."""
        self._session.restore(self._before)

    def between_passes(self, first_losses: Tensor) -> None:
        """After a microbatch, save a checkpoint if one is due, and stop if the run was interrupted.

        The checkpoint holds the first losses of this step's first microbatch. A resumed run must reproduce them, which
        shows that its replay was right.
        """
        if self._saved:
            expected, self._saved = self._saved["next"], None
            # After a finished stage there may be a last step, which the budget cuts short again.
            if expected is not None and not self._reproduces(expected, first_losses):
                raise NotReplayable
        checkpoints = self._checkpoints
        if checkpoints.folder is None:
            return
        interval = max(INTERVAL, checkpoints.write_seconds / WRITING_SHARE)
        due = not checkpoints.busy and time.monotonic() - checkpoints.saved_at >= interval
        dues, signals = zip(*distributed.all_gather((due, self._interruption.signal)), strict=True)
        if (all(dues) or any(signals)) and self._done > self._saved_steps and first_losses.isfinite().all():
            self._save({"count": len(first_losses), "losses": first_losses[:COMPARED_LOSSES].tolist()})
        if any(signals):
            self._finish_writing()
            self._interruption.stop(max(signals))

    def _reproduces(self, expected: dict[str, Any], losses: Tensor) -> bool:
        """Compare the losses that both runs have, since their passes may differ in size."""
        pairs = list(zip(expected["losses"], losses[:COMPARED_LOSSES].tolist(), strict=False))
        # In 16 bits, another size of pass or another kernel rounds differently.
        alike = expected["count"] == len(losses) and not policy_for(losses.device).accelerator
        return math.isclose(*map(fmean, zip(*pairs, strict=True)), rel_tol=1e-3 if alike else 0.03, abs_tol=1e-6)

    def end(self, loss: float | None) -> None:
        """Record a finished step's loss, and how the step changed the session."""
        self._session.oracle.end_round()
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
        worthwhile = checkpoints.unsaved_seconds + seconds >= max(CHEAP, checkpoints.write_seconds / WRITING_SHARE)
        if any(distributed.all_gather(worthwhile or self._interruption.signal)):
            self._save(None)
            self._finish_writing()
        else:
            checkpoints.unsaved_seconds += seconds

    def _save(self, next_losses: dict[str, Any] | None) -> None:
        state = self._learner.state(finished=next_losses is None)
        self._checkpoints.write({"steps": self._steps, "next": next_losses, "learner": state}, self._session.device)
        self._saved_steps = self._done

    def _finish_writing(self) -> None:
        self._checkpoints.wait()
        distributed.barrier()  # A rank that stopped now would make the launcher end those that are still writing.

    def _restore_monitor(self) -> None:
        if self._saved and self._checkpoints.monitor:
            self._checkpoints.monitor.resume(self._saved["notes"])
