"""The rule of `--attack auto`: a track's attacks run against a defense in turn, until one recovers 90%."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from bench.records.schema import Record
from bench.records.tracks import AUTO_STOP, figure_of
from bench.runner.cells import Cell


def prerequisites(cells: Iterable[Cell]) -> dict[Cell, list[Cell]]:
    """Map each cell of `auto` to the earlier cells on its model, defense, seed and budget. Other cells have none."""
    found: dict[Cell, list[Cell]] = {}
    groups: dict[object, list[Cell]] = {}
    for cell in cells:
        group = groups.setdefault((cell.setup, cell.labels[0], cell.seed, cell.budget), [])
        found[cell] = list(group) if cell.auto else []
        group.append(cell)
    return found


def any_copied(cells: Iterable[Cell], records: Mapping[str, Record]) -> bool:
    """Tell whether the attack of one of `cells` has recovered `AUTO_STOP`, according to `records`, which are by id."""
    return any((figure_of(records[cell.id]) or 0) >= AUTO_STOP for cell in cells if cell.id in records)


def needless_cells(cells: Iterable[Cell], records: Mapping[str, Record]) -> set[Cell]:
    """Return the cells of `auto` that need not run, because an earlier attack in `records` recovered `AUTO_STOP`."""
    return {cell for cell, earlier in prerequisites(cells).items() if any_copied(earlier, records)}
