"""Orders and ranks the defenses of a board by what a copy costs."""

from __future__ import annotations

import math
from collections import Counter

from bench.ranking.board import Row
from bench.ranking.costs import NEARLY_ALL
from bench.ranking.curves import strongest_for
from bench.ranking.results import gives_up_more


def by_cost_of_half(row: Row) -> tuple[object, ...]:
    """Sort key: the rows that have not fallen, the furthest tested first, and then the others, the dearest first."""
    if row.cost and row.cost.breaks:
        return True, -row.cost.flops, -row.cost.query_tokens, row.cost.result.figure, row.defense
    tested = round(math.log2(1 + row.cost.flops)) if row.cost else -1
    figure = row.strongest.figure if row.strongest else math.inf
    return False, bool(row.unranked), row.verdict != "held", -tested, figure, row.defense


def ranked(rows: list[Row]) -> list[Row]:
    """Set each row's rank, and return the rows in order.

    A row's rank is 1 plus the number of rows before it that are clearly safer. It is never better than theirs.
    """
    rows = sorted(rows, key=by_cost_of_half)
    rivals = [row for row in rows if row.cost and not row.unranked]
    rank = 1
    for place, row in enumerate(rivals):
        row.rank = rank = max(rank, 1 + sum(_is_safer(other, row) for other in rivals[:place]))
    sharing = Counter(row.rank for row in rivals)
    for row in rivals:
        row.tied = sharing[row.rank] > 1
    return rows


def _is_safer(row: Row, other: Row) -> bool:
    """Whether `row` still stood well past the cost at which `other` fell, or gives up significantly less.

    Figures are compared at a cost that both have reached, so a row gains nothing from having been tested less.
    """
    assert row.cost
    assert other.cost
    if other.cost.breaks and other.cost.flops < NEARLY_ALL * row.cost.flops:
        return True
    flops = min(row.cost.flops, other.cost.flops)
    ours, theirs = (strongest_for(flops, one.counted) for one in (row, other))
    return bool(ours and theirs and gives_up_more(theirs, ours))
