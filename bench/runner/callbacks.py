"""The events of a run, and how they are passed to observers such as progress bars and W&B."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bench.metrics.drift import Regression
    from bench.records.schema import CurvePoint, Record
    from bench.runner.cells import Cell

log = logging.getLogger(__name__)


class Observer:
    """Receives the events of a run. Subclass it, and override the methods for the events that you need."""

    def opened(self) -> None:
        """Called when a run begins, before its models and data are found, which may take a while."""

    def planned(self, pending: Sequence[Cell], stored: int) -> None:
        """Called before any cell runs, with the cells to run and the number of cells that are already stored."""

    def started(self, cell: Cell) -> None: ...

    def progressed(self, activity: str, done: float, total: float) -> None: ...

    def stepped(self, point: CurvePoint) -> None: ...

    def finished(self, record: Record) -> None:
        """Called when a cell has ended and its record is stored."""

    def completed(self, records: Sequence[Record]) -> None:
        """Called once every cell has a record, with all the records, including those that were already stored."""

    def compared(self, found: Regression) -> None:
        """Called after `closed`, when a regression run has been compared with its baseline."""

    def closed(self) -> None:
        """Called when the run is over, whether it succeeded or failed."""


class Callbacks:
    """Passes each event to all observers. If an observer raises, a warning is logged once and the run goes on."""

    def __init__(self, observers: Sequence[Observer]) -> None:
        self._observers = observers
        self._failed: set[str] = set()

    def emit(self, event: str, *args: Any) -> None:
        for observer in self._observers:
            try:
                getattr(observer, event)(*args)
            except Exception as error:
                name = type(observer).__name__
                if name not in self._failed:
                    self._failed.add(name)
                    log.warning("%s failed (%s). The results are stored all the same.", name, error)
