"""How progress bars and W&B hear from the runner."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from bench.data.user_files import notices

if TYPE_CHECKING:
    from bench.metrics.drift import Regression
    from bench.records.schema import CurvePoint, Record
    from bench.runner.cells import Cell

log = logging.getLogger(__name__)


class Observer:
    """Override the calls that you want."""

    def opened(self) -> None:
        """A run begins. Finding its models and data comes first, and may take a while."""

    def planned(self, pending: Sequence[Cell], stored: int) -> None:
        """Before any work: the cells to run, and how many more come from the store."""

    def started(self, cell: Cell) -> None: ...

    def progressed(self, activity: str, done: float, total: float) -> None: ...

    def stepped(self, point: CurvePoint) -> None: ...

    def finished(self, record: Record) -> None:
        """The record is already in the store."""

    def completed(self, records: Sequence[Record]) -> None:
        """Every cell has its record, those from the store included."""

    def compared(self, found: Regression) -> None:
        """A regression run has been held against its baseline. It comes after `closed`."""

    def closed(self) -> None:
        """The run is over, however it ended."""


class Callbacks:
    """Tells several observers. One that raises is named, and costs no result."""

    def __init__(self, observers: Sequence[Observer]) -> None:
        self._observers = observers
        self._named: set[str] = set()

    def emit(self, event: str, *args: Any) -> None:
        if event == "closed":
            notices.forget()
        for observer in self._observers:
            try:
                getattr(observer, event)(*args)
            except Exception as error:
                name = type(observer).__name__
                if name not in self._named:
                    self._named.add(name)
                    log.warning("%s failed (%s). The results are stored all the same.", name, error)
