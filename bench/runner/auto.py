"""The rules of `--attack auto`, by which the results of a defense's earlier cells make its later ones needless.

On the first rung, a track's attacks run in turn until one recovers 90%. Each higher rung runs the attacks that can use
its larger budget, until one recovers half.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from bench.records.schema import WRONG_INPUT, Record
from bench.records.suites import can_use_more
from bench.records.tracks import BROKEN, figure_of
from bench.runner.budgets import size
from bench.runner.cells import Cell


def prerequisites(cells: Iterable[Cell]) -> dict[Cell, list[Cell]]:
    """Map each cell of `auto` to the earlier cells on its model and defense whose results it waits for."""
    found: dict[Cell, list[Cell]] = {}
    groups: dict[object, list[Cell]] = {}
    runs = {cell: _apart_from_seed(cell) for cell in cells}
    for cell, run in runs.items():
        on_defense = groups.setdefault((cell.setup, cell.labels[0]), [])
        beside = groups.setdefault((cell.setup, cell.labels[0], cell.seed, cell.budget), [])
        if cell.rung:  # A break is a mean over seeds, so an attack that has begun on a rung runs with every seed.
            found[cell] = [other for other in on_defense if runs[other][0] <= run[0] and runs[other] != run]
        else:
            found[cell] = list(beside) if cell.auto else []
        on_defense.append(cell)
        beside.append(cell)
    return found


def _apart_from_seed(cell: Cell) -> tuple[tuple[float, float], str]:
    """Return the size of the cell's budget and its attack, which tell one defense's cells apart but for their seed."""
    return size(cell.budget), cell.labels[1]


def is_needless(cell: Cell, earlier: Sequence[Cell], records: Mapping[str, Record]) -> bool:
    """Tell whether a cell need not run, given the results of its `prerequisites`. `records` are by id.

    On a higher rung, an attack that doesn't scale is needless until the rung below has cut it short.
    """
    done = {other: records[other.id] for other in earlier if other.id in records}
    if not cell.rung:
        return any((figure_of(record) or 0) >= cell.enough for record in done.values())
    below = [done.get(other) for other in earlier if (other.labels, other.seed) == (cell.labels, cell.seed)]
    if any(record and record.status == "not_applicable" for record in below):
        return True
    if not (cell.attack.scales or (below and below[-1] and _was_cut_short(below[-1]))):
        return True
    # A seed that has no figure counts as zero, so that one lucky seed doesn't end the climb.
    figures: dict[object, list[float]] = {}
    for other in earlier:
        figure = figure_of(done[other]) if other in done else None
        figures.setdefault(_apart_from_seed(other), []).append(figure or 0.0)
    return any(fmean(of_seeds) >= BROKEN for of_seeds in figures.values())


def _was_cut_short(record: Record) -> bool:
    if record.status == "failed":
        return str(record.reason).startswith(WRONG_INPUT) and "Raise --" in str(record.reason)
    return can_use_more(record)


def needless_cells(cells: Iterable[Cell], records: Mapping[str, Record]) -> set[Cell]:
    """Return the cells of `auto` that need not run, given the `records` of earlier ones."""
    return {cell for cell, earlier in prerequisites(cells).items() if is_needless(cell, earlier, records)}
