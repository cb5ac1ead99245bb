"""All the tables at a glance: a row for each defense, and a column for each model and track."""

from __future__ import annotations

import math
from collections.abc import Sequence

from bench.ranking.board import Board, Column, Entry, Overview, OverviewRow, Row
from bench.ranking.migrations import is_namesake
from bench.ranking.results import is_break
from bench.ranking.tables import has_easy_tasks, victim_of
from bench.records.built_in import built_in

Placed = tuple[Board, Row]


def overview_of(boards: Sequence[Board]) -> Overview:
    """`boards` have their verdicts, and the fullest comes first. Columns keep that order."""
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
        rows=sorted(rows, key=_place),
    )


def _place(row: OverviewRow) -> tuple[bool, bool, float]:
    """As the first column ranks them. Those that it lacks follow, the smallest enclave first."""
    size = next(filter(None, row.cells)).price.get("secured_megabytes") or 0
    return row.reference, not row.cells[0], 0 if row.cells[0] else size


def _row(label: str, cells: Sequence[Sequence[Placed]]) -> OverviewRow:
    rows = [row for cell in cells for _, row in cell]
    use = max((record.defense for row in rows for record in row.records), key=lambda use: use.version)
    ours = not (use.paper or any(is_namesake(record, record.defense) for record in rows[0].records))
    known = built_in("defenses").get(use.name, {}) if ours else {}
    return OverviewRow(
        defense=label,
        reference=rows[0].reference,
        summary=use.summary,
        paper=use.paper or known.get("paper", ""),
        claim=use.claim or known.get("claim", ""),
        cells=[_entry(cell) if cell else None for cell in cells],
    )


def _entry(placed: Sequence[Placed]) -> Entry:
    """Of the defense's newest version. A break under any budget counts, and otherwise the largest budget's verdict.

    The tasks that need no download count only where nothing else has a figure.
    """
    newest = max(row.records[0].defense.version for _, row in placed)
    placed = [(board, row) for board, row in placed if row.records[0].defense.version == newest]
    placed = [(board, row) for board, row in placed if row.strongest and not has_easy_tasks(row.records)] or placed
    broken = [(board, row) for board, row in placed if row.strongest and is_break(row.strongest)]
    board, row = broken[0] if broken else max(placed, key=_effort)
    breaks = [row.cost for _, row in placed if row.cost and row.cost.breaks]
    best = row.strongest
    cells = best.finished if best else row.records
    return Entry(
        verdict=row.verdict,
        figure=best and best.figure,
        interval=best and best.figure_interval,
        attack=best and best.attack,
        cost=min(breaks, key=lambda cost: (cost.flops, cost.query_tokens), default=row.cost),
        budget=board.budget,
        price=row.price,
        doubts=row.doubts,
        command=cells[0].provenance.command,
        row=row,
    )


def _effort(placed: Placed) -> tuple[bool, bool, float, float, bool]:
    """Of equal budgets, a doubt wins."""
    board, row = placed
    caps = (board.budget.flops or math.inf, board.budget.query_tokens or math.inf)
    return row.verdict == "broken", bool(row.strongest), *caps, row.verdict == "open"
