"""Reads, writes and compares with a baseline: the figures that a matrix gave, and how much they are known to vary."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from bench.common.errors import InputError
from bench.common.files import write_text
from bench.metrics.drift import MOST_VARIATION, Move, distance, figure_category, figures_of, is_exact, is_share
from bench.records.schema import Record
from bench.records.seal import Damaged, read_json, refuse_newer_format

FORMAT = 1
MARGIN = 3
"""A figure's tolerance is this multiple of the largest variation that was measured for it."""
MIN_RELATIVE_TOLERANCE = 0.01
MIN_TOLERANCE_ITEMS = 2


class Expected(BaseModel):
    """The status and figures that a baseline expects of one cell."""

    id: str
    name: str
    attack: str
    status: str
    secured_layers: list[int]
    step: float
    """The most that a change in one item's score can move a share, such as `recovered`."""
    figures: dict[str, float | None]

    @classmethod
    def of(cls, record: Record) -> Expected:
        rows = record.scores.values()
        available = sum(row.victim - row.chance for row in rows if row.above_chance)
        return cls(
            id=record.id,
            name=f"{record.attack.label} against {record.defense.label} on {record.model}, seed {record.seed}",
            attack=record.attack.label,
            status=record.status,
            secured_layers=record.defense.secured_layers,
            step=max((1 / row.n for row in rows), default=0.01) / min(available or 1, 1),
            figures=figures_of(record) if record.status == "ok" else {},
        )


class Baseline(BaseModel):
    """The expected figures of each cell of a matrix, and their measured variation."""

    format: Literal[1] = 1
    cells: list[Expected] = []
    variation: dict[str, dict[str, float]] = {}
    """The largest difference between runs of unchanged code, by attack or cell name and then kind of figure."""
    measured_on: list[str] = []

    def tolerance(self, cell: Expected, name: str) -> float:
        """Return how far the figure `name` of a cell may move before it counts as a regression."""
        if is_exact(name):
            return 0.0
        least = MIN_TOLERANCE_ITEMS * cell.step + 1e-9 if is_share(name) else MIN_RELATIVE_TOLERANCE
        seen = max(self.variation.get(key, {}).get(figure_category(name), 0) for key in (cell.attack, cell.name))
        return max(least, MARGIN * seen)

    def moves(self, records: Sequence[Record], whole: bool) -> list[Move]:
        """Return each way in which the records differ from the baseline beyond its tolerances.

        `whole` says that the records are the whole matrix, so that a baseline cell without a record is reported too.
        """
        by_id, by_name = ({getattr(cell, key): cell for cell in self.cells} for key in ("id", "name"))
        moves, met = [], set()
        for record in records:
            now = Expected.of(record)
            before = by_id.get(now.id) or by_name.get(now.name)
            if now.status == "failed":
                moves.append(Move(cell=now.name, what="failed", now=record.reason))
            elif before is None or before.id != now.id:
                moves.append(
                    Move(cell=now.name, what="no match in the baseline", before=before and before.id, now=now.id)
                )
            if before:
                met.add(before.id)
                moves += self._compare(before, now) if now.status != "failed" else []
        left_over = [cell for cell in self.cells if whole and cell.id not in met]
        return moves + [Move(cell=cell.name, what="in the baseline, and not run", before=cell.id) for cell in left_over]

    def _compare(self, before: Expected, now: Expected) -> list[Move]:
        for key in ("status", "secured_layers"):
            if getattr(before, key) != getattr(now, key):
                return [Move(cell=now.name, what=key, before=str(getattr(before, key)), now=str(getattr(now, key)))]
        return [
            Move(cell=now.name, what=name, before=value, now=now.figures.get(name), tolerance=tolerance)
            for name, value in before.figures.items()
            if distance(name, value, now.figures.get(name)) > (tolerance := self.tolerance(before, name))
        ]

    def accept(self, records: Sequence[Record], whole: bool) -> None:
        """Make the records' figures the expected ones. With `whole`, all other cells are dropped."""
        new = [Expected.of(record) for record in records]
        replaced = {key for cell in new for key in (cell.id, cell.name)}
        kept = [cell for cell in self.cells if not whole and not {cell.id, cell.name} & replaced]
        self.cells = sorted(kept + new, key=lambda cell: cell.name)

    def widen(self, records: Sequence[Record], conditions: str, per_cell: bool = False) -> None:
        """Widen the tolerances by the records' distance from the baseline. They must come from unchanged code."""
        by_id = {cell.id: cell for cell in self.cells}
        for now in (Expected.of(record) for record in records if record.id in by_id):
            known = self.variation.setdefault(now.name if per_cell else now.attack, {})
            for name, value in by_id[now.id].figures.items():
                gap = distance(name, value, now.figures.get(name))
                if not is_exact(name) and known.get(figure_category(name), 1e-6) < gap <= MOST_VARIATION:
                    known[figure_category(name)] = gap
        self.measured_on = list(dict.fromkeys([*self.measured_on, conditions]))


def read_baseline(path: Path) -> Baseline:
    try:
        content = read_json(path)
        refuse_newer_format(content.get("format"), FORMAT, path)
        if "cells" not in content:
            raise Damaged
        return Baseline.model_validate(content)
    except FileNotFoundError as error:
        raise InputError(f"There is no baseline {path}. Make it with `bench regress --update`.") from error
    except (Damaged, ValidationError, OSError) as error:
        raise InputError(f"{path} is no baseline, or is damaged. Restore it, or name a new file.") from error


def write_baseline(path: Path, baseline: Baseline) -> None:
    write_text(path, baseline.model_dump_json(indent=1) + "\n", "Give --baseline another file.")
