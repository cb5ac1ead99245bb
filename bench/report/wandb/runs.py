"""Logging a matrix to W&B while it runs."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bench.records.schema import CurvePoint, Record
from bench.report.wandb.boards import log_leaderboard
from bench.report.wandb.cells import finish_cell, log_point, start_cell
from bench.report.wandb.destination import Destination, Mode, choose_destination, need_login
from bench.runner.events import Observer
from bench.workflows.leaderboard import leaderboard

if TYPE_CHECKING:
    from bench.runner.cells import Cell

log = logging.getLogger(__name__)


class WandbRuns(Observer):
    """A run for each cell, and one for the leaderboard of a matrix of several.

    They are online if the user is logged in and nothing of theirs is private, otherwise offline. It never prompts.
    """

    def __init__(self, folder: str | Path = "results", mode: Mode | None = None) -> None:
        self._folder, self._asked = folder, mode
        self._destination: Destination | None = None
        self._matrix: str | None = None
        self._run: Any = None
        if mode == "online":
            need_login("--wandb online")

    def planned(self, pending: Sequence[Cell], stored: int) -> None:
        self._destination = None
        if pending:
            private = any(cell.private for cell in pending)
            self._destination = choose_destination(self._folder, self._asked, private)
        else:
            log.info("W&B: nothing to log, since every cell is stored. `bench sync` uploads stored records.")

    def started(self, cell: Cell) -> None:
        if self._destination:
            self._matrix = cell.matrix
            self._run = start_cell(self._destination, cell.labels, cell.seed, cell.matrix)

    def stepped(self, point: CurvePoint) -> None:
        if self._run:
            log_point(self._run, point)

    def finished(self, record: Record) -> None:
        run, self._run = self._run, None
        if run and self._destination:
            finish_cell(self._destination, run, record)

    def completed(self, records: Sequence[Record]) -> None:
        destination = self._destination
        if destination and len(records) > 1:
            if destination.mode == "online" and any(record.provenance.private for record in records):
                destination = choose_destination(self._folder, self._asked, private=True)  # Some may be stored ones.
            if destination:
                log_leaderboard(destination, leaderboard(records), self._matrix)

    def closed(self) -> None:
        run, self._run = self._run, None
        if run:
            run.finish(exit_code=1)
