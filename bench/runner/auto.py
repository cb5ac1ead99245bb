"""The rules of `--attack auto`, by which the results of a defense's earlier cells make its later ones needless.

On the first rung, a track's attacks run in turn until one recovers 90%. The higher rungs run until one recovers half.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from bench.records.schema import Record
from bench.records.tracks import AUTO_STOP, BROKEN, figure_of
from bench.runner.budgets import size
from bench.runner.cells import Cell


def prerequisites(cells: Iterable[Cell]) -> dict[Cell, list[Cell]]:
    """Map each cell of `auto` to the earlier cells on its model and defense whose results it waits for."""
    found: dict[Cell, list[Cell]] = {}
    groups: dict[object, list[Cell]] = {}
    for cell in cells:
        on_defense = groups.setdefault((cell.setup, cell.labels[0]), [])
        beside = groups.setdefault((cell.setup, cell.labels[0], cell.seed, cell.budget), [])
        if cell.rung:  # A break is a mean over seeds, so an attack that has begun on a rung runs with every seed.
            smaller = (other for other in on_defense if size(other.budget) <= size(cell.budget))
            found[cell] = [other for other in smaller if _apart_from_seed(other) != _apart_from_seed(cell)]
        else:
            found[cell] = list(beside) if cell.auto else []
        on_defense.append(cell)
        beside.append(cell)
    return found


def _apart_from_seed(cell: Cell) -> object:
    """Return what the cells of one defense share if they differ only in their seed."""
    return cell.labels[1], cell.budget


def is_needless(cell: Cell, earlier: Sequence[Cell], records: Mapping[str, Record]) -> bool:
    """Tell whether the results of a cell's `prerequisites` make it needless. `records` are by id."""
    done = {other: records[other.id] for other in earlier if other.id in records}
    if not cell.rung:
        return any((figure_of(record) or 0) >= AUTO_STOP for record in done.values())
    same_attack = (other for other in done if (other.labels, other.seed) == (cell.labels, cell.seed))
    if any(done[other].status == "not_applicable" for other in same_attack):
        return True
    # A seed that has no figure counts as zero, so that one lucky seed doesn't end the climb.
    figures: dict[object, list[float]] = {}
    for other in earlier:
        figure = figure_of(done[other]) if other in done else None
        figures.setdefault(_apart_from_seed(other), []).append(figure or 0.0)
    return any(fmean(of_seeds) >= BROKEN for of_seeds in figures.values())


def needless_cells(cells: Iterable[Cell], records: Mapping[str, Record]) -> set[Cell]:
    """Return the cells of `auto` that need not run, given the `records` of earlier ones."""
    return {cell for cell, earlier in prerequisites(cells).items() if is_needless(cell, earlier, records)}
