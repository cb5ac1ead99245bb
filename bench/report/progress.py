"""Shows a run's progress on standard error."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, Task, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

from bench.report import formats
from bench.runner.callbacks import Observer

if TYPE_CHECKING:
    from bench.records.schema import Record
    from bench.runner.cells import Cell

LOG_SECONDS = 8
"""The seconds between progress lines when standard error is not a terminal."""


class ProgressBars(Observer):
    """An observer that shows progress bars in a terminal, and prints occasional lines otherwise."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
        )
        self._bars = Progress(*columns, console=self._console, transient=True, speed_estimate_period=3600)
        self._cells: TaskID | None = None
        self._current: Task | None = None
        self._count = self._total = 0
        self._logged = time.monotonic()
        self._over = threading.Event()

    def opened(self) -> None:
        self._over = threading.Event()
        self._begin("Finding the models and the data")
        if not self._console.is_terminal:
            threading.Thread(target=self._keep_logging, args=[self._over], daemon=True).start()

    def planned(self, pending: Sequence[Cell], stored: int) -> None:
        self._begin("Reading the queries")
        self._count, self._total = 0, len(pending)
        most = "up to " if any(cell.auto for cell in pending) else ""
        self._console.print(f"Cells: {most}{len(pending)} to run, {stored} from the store.")
        if self._cells is not None:
            self._bars.remove_task(self._cells)
        self._cells = self._bars.add_task("All cells", total=len(pending)) if len(pending) > 1 else None

    def started(self, cell: Cell) -> None:
        self._count += 1
        defense, attack = cell.labels
        where = f"{cell.setup.source.name}, seed {cell.seed}"
        where += f", within {formats.budget(cell.budget)}" * bool(cell.setup.settings.budget)
        # A result may call for a cell that was not planned, on a higher rung.
        self._console.print(f"[{self._count}/{max(self._count, self._total)}] {attack} against {defense} on {where}")
        self._begin("Working")

    def progressed(self, activity: str, done: float, total: float) -> None:
        # An activity that resumes gets a new bar, so that the pause doesn't distort the estimate of the time left.
        if self._current is None or self._current.description != activity:
            self._begin(activity, done, total)
        assert self._current
        self._bars.update(self._current.id, completed=done, total=total)
        self._log_if_due()
        if done >= total:
            self._begin("Working")

    def finished(self, record: Record) -> None:
        self._clear()
        if self._cells is not None:
            self._bars.advance(self._cells)
        self._console.print(f"  {record.status}: {record.reason or f'record {record.id}'}")

    def closed(self) -> None:
        self._over.set()
        self._clear()
        if self._bars.live.is_started:
            self._bars.stop()

    def _begin(self, activity: str, done: float = 0, total: float | None = None) -> None:
        """Replace the current activity's bar with a new one. Without a `total`, the bar pulses."""
        self._clear()
        self._bars.add_task(activity, total=total, completed=done)  # type: ignore[arg-type]
        self._current = self._bars.tasks[-1]
        if self._console.is_terminal:
            self._bars.start()

    def _keep_logging(self, over: threading.Event) -> None:
        while not over.wait(LOG_SECONDS / 8):
            self._log_if_due()

    def _log_if_due(self) -> None:
        if (task := self._current) and not self._console.is_terminal and time.monotonic() - self._logged > LOG_SECONDS:
            self._logged = time.monotonic()
            left = f", {timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
            spent = timedelta(seconds=int(task.elapsed or 0))
            so_far = f"{task.percentage:.0f}%{left}" if task.total else f"{spent} so far"
            self._console.print(f"  {task.description}: {so_far}")

    def _clear(self) -> None:
        if self._current is not None:
            self._bars.remove_task(self._current.id)
            self._current = None
