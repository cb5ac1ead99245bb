"""Summarises all boards in one table, with a row for each defense and a column for each model and track."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from bench.ranking.board import Board, Column, Overview, OverviewCell, OverviewRow, Row
from bench.ranking.costs import NEARLY_ALL
from bench.ranking.notes import has_easy_tasks
from bench.ranking.rank import by_cost_of_half
from bench.records.conditions import subject_of, victim_of

Placed = tuple[Board, Row]


def overview_of(boards: Sequence[Board]) -> Overview:
    """Build the overview of boards that already have their verdicts. Its columns follow the order of `boards`."""
    by_victim: dict[object, list[Board]] = {}
    for board in boards:
        by_victim.setdefault(victim_of(board.rows[0].records[0]), []).append(board)
    by_defense: dict[str, list[list[Placed]]] = {}
    for column, same in enumerate(by_victim.values()):
        for board, row in ((one, row) for one in same for row in one.rows):
            cells = by_defense.setdefault(row.records[0].defense.label, [[] for _ in by_victim])
            cells[column].append((board, row))
    rows = (_row(label, cells) for label, cells in by_defense.items())
    return Overview(
        columns=[Column(**same[0].model_dump(include={"model", "base", "track"})) for same in by_victim.values()],
        rows=sorted(rows, key=_row_order),
    )


def _row_order(row: OverviewRow) -> tuple[object, ...]:
    """Sort key: by the cost of half in the first column that has the defense, with the references last."""
    column, cell = next((column, cell) for column, cell in enumerate(row.cells) if cell)
    return row.reference, column, by_cost_of_half(cell.row)


def _row(label: str, cells: Sequence[Sequence[Placed]]) -> OverviewRow:
    rows = [row for cell in cells for _, row in cell]
    use = max((record.defense for row in rows for record in row.records), key=lambda use: use.version)
    return OverviewRow(
        defense=label,
        reference=rows[0].reference,
        summary=use.summary,
        paper=use.paper,
        claim=use.claim,
        cells=[_cell(cell) if cell else None for cell in cells],
    )


def _cell(placed: Sequence[Placed]) -> OverviewCell:
    """Summarise the rows of a defense's newest version on one victim. A break in any of them counts."""
    newest = max(row.records[0].defense.version for _, row in placed)
    by_tasks: dict[Hashable, list[Placed]] = {}
    for board, row in placed:
        if row.records[0].defense.version == newest:
            by_tasks.setdefault(subject_of(row.records[0]), []).append((board, row))
    # A run on more items of the same tasks resolves a doubt, but a run on other tasks doesn't.
    fullest = [max(same, key=lambda p: (_priority(p), _size(p), p[1].verdict == "open")) for same in by_tasks.values()]
    _, row = max(fullest, key=lambda p: (_priority(p), p[1].verdict == "open", _size(p)))
    worst = row.worst_case
    records = worst.finished if worst else row.records
    return OverviewCell(
        **row.standing,
        figure=worst and worst.figure,
        interval=worst and worst.figure_interval,
        attack=worst and worst.attack,
        budget=records[0].budget,
        command=records[0].provenance.command,
        row=row,
    )


def _priority(placed: Placed) -> tuple[object, ...]:
    """Sort key: prefer a break, a measured share, real benchmarks, and then more FLOPs (roughly, up to the threat)."""
    board, row = placed
    flops = 0 if row.verdict == "broken" or not row.spent else min(row.spent.flops, NEARLY_ALL * board.threat.flops)
    has_figure, real_tasks = row.worst_case is not None, not has_easy_tasks(row.records)
    return row.verdict == "broken", has_figure, real_tasks, not row.broken_elsewhere, round(math.log2(1 + flops))


def _size(placed: Placed) -> tuple[int, int]:
    """Return the number of items and of held-out texts that a row was scored on."""
    board, row = placed
    return sum(board.items.values()), max(len(record.tuning.base_kl) if record.tuning else 0 for record in row.records)
