"""Observers that log to W&B while `bench run` or `bench regress` runs."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bench.metrics.drift import figures_of
from bench.records.schema import CurvePoint, Record
from bench.report.wandb.cells import finish_cell, log_point, start_cell
from bench.report.wandb.destination import Destination, Mode, choose_destination, require_login, table_of
from bench.report.wandb.leaderboard import log_leaderboard
from bench.runner.callbacks import Observer
from bench.workflows.leaderboard import leaderboard

if TYPE_CHECKING:
    from bench.metrics.drift import Regression
    from bench.runner.cells import Cell

log = logging.getLogger(__name__)

REGRESS = "regress"


class _Wandb(Observer):
    def __init__(self, folder: str | Path, mode: Mode | None) -> None:
        self._folder, self._asked = folder, mode
        self._destination: Destination | None = None
        if mode == "online":
            require_login("--wandb online")

    def planned(self, pending: Sequence[Cell], stored: int) -> None:
        self._destination = choose_destination(self._folder, self._asked, any(cell.private for cell in pending))


class WandbRuns(_Wandb):
    """An observer that logs a W&B run for each cell, and one for the leaderboard if there are several cells.

    By default it logs online if the user is logged in and neither model nor data is private, and otherwise offline.
    `choose_destination` gives the exceptions. It never prompts for a login.
    """

    def __init__(self, folder: str | Path = "results", mode: Mode | None = None) -> None:
        super().__init__(folder, mode)
        self._matrix: str | None = None
        self._run: Any = None
        self._private: bool | None = None
        """Whether the destination was chosen for private cells. None until there is a cell to run."""

    def opened(self) -> None:
        self._destination = self._private = None

    def planned(self, pending: Sequence[Cell], stored: int) -> None:
        # `bench recommend` plans many times. The choice stands, and is announced once, unless private cells follow.
        private = any(cell.private for cell in pending)
        if pending and (self._private is None or private > self._private):
            self._private = private
            super().planned(pending, stored)

    def started(self, cell: Cell) -> None:
        if self._destination:
            self._matrix = cell.matrix
            self._run = start_cell(self._destination, cell.labels, cell.budget, cell.seed, cell.matrix)

    def stepped(self, point: CurvePoint) -> None:
        if self._run:
            log_point(self._run, point)

    def finished(self, record: Record) -> None:
        run, self._run = self._run, None
        if run and self._destination:
            finish_cell(self._destination, run, record)

    def completed(self, records: Sequence[Record]) -> None:
        if self._private is None:
            log.info("W&B: nothing to log, since every cell is stored. `bench sync` uploads stored records.")
        destination = self._destination
        if destination and len(records) > 1:
            if destination.mode == "online" and any(record.provenance.private for record in records):
                destination = choose_destination(
                    self._folder, self._asked, private=True
                )  # A stored record may be private.
            if destination:
                log_leaderboard(destination, leaderboard(records), self._matrix)

    def closed(self) -> None:
        run, self._run = self._run, None
        if run:
            run.finish(exit_code=1)


class WandbNights(_Wandb):
    """An observer that logs each `bench regress` as one W&B run.

    Each figure has the same name in every run, so that a chart over runs shows its drift.
    """

    def __init__(self, folder: str | Path = "results/regress", mode: Mode | None = None) -> None:
        super().__init__(folder, mode)

    def compared(self, found: Regression) -> None:
        if not self._destination:
            return
        first = found.records[0].provenance
        matrix = str(first.matrix).rpartition("-")[0]
        config = {"matrix": matrix, "hardware": first.hardware, "versions": first.versions}
        run = self._destination.start(
            REGRESS, f"{matrix} {datetime.now(UTC):%Y-%m-%d %H:%M}", f"{REGRESS}-{matrix}", config
        )
        try:
            run.log(_figures(found))
        finally:
            run.finish(exit_code=int(not found.passed))


def _figures(found: Regression) -> dict[str, Any]:
    figures: dict[str, Any] = {"passed": int(found.passed), "moved": len(found.moves)}
    several = len({record.model for record in found.records}) > 1
    for record in (record for record in found.records if record.status == "ok"):
        cell = f"{record.model * several} {record.defense.label} {record.attack.label} {record.seed}".strip()
        own = {**figures_of(record), "cost.seconds": record.cost.seconds}
        # W&B reads a dot as nesting.
        figures.update({f"{name}/{cell}".replace(".", "_"): value for name, value in own.items()})
    if found.moves:
        figures["moves"] = table_of([{key: str(value) for key, value in move} for move in found.moves])
    return figures
