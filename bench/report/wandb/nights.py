"""A regression run as one W&B run."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bench.metrics.drift import figures_of
from bench.report.wandb.destination import Destination, Mode, choose_destination, need_login, table_of
from bench.runner.events import Observer

if TYPE_CHECKING:
    from bench.metrics.drift import Regression
    from bench.runner.cells import Cell

JOB = "regress"


class WandbNights(Observer):
    """Each figure has the same key every night, so that a chart over runs shows its drift."""

    def __init__(self, folder: str | Path = "results/regress", mode: Mode | None = None) -> None:
        self._folder, self._asked = folder, mode
        self._destination: Destination | None = None
        if mode == "online":
            need_login("--wandb online")

    def planned(self, pending: Sequence[Cell], stored: int) -> None:
        self._destination = choose_destination(self._folder, self._asked, any(cell.private for cell in pending))

    def compared(self, found: Regression) -> None:
        if not self._destination:
            return
        first = found.records[0].provenance
        matrix = str(first.matrix).rpartition("-")[0]
        config = {"matrix": matrix, "hardware": first.hardware, "versions": first.versions}
        run = self._destination.start(JOB, f"{matrix} {datetime.now(UTC):%Y-%m-%d %H:%M}", f"{JOB}-{matrix}", config)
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
