"""Ranks the defenses of a board by how much their strongest attack recovers."""

from __future__ import annotations

import math
from collections import Counter

from bench.ranking.board import Row
from bench.ranking.results import gives_up_more


def ranked(rows: list[Row]) -> list[Row]:
    """Set each row's rank, and return the rows in order.

    A row's rank is 1 plus the number of rows from which significantly less is recovered. It is never better than the
    rank of a row with a lower share recovered.
    """
    rivals = [(row, row.strongest) for row in rows if row.strongest and not row.unranked]
    rivals.sort(key=lambda rival: rival[1].figure or 0.0)
    rank = 1
    for below, (row, ours) in enumerate(rivals):
        safer = sum(gives_up_more(ours, theirs) for _, theirs in rivals[:below])
        row.rank = rank = max(rank, 1 + safer)  # A wide interval must not lift a row above a safer one.
    sharing = Counter(row.rank for row, _ in rivals)
    for row, _ in rivals:
        row.tied = sharing[row.rank] > 1

    def place(row: Row) -> tuple[float, float, float, float, str]:
        if not (row.rank and row.strongest):
            return math.inf, 0, 0, 0, row.defense
        flops, tokens = (row.half.flops, row.half.query_tokens) if row.half else (math.inf, math.inf)
        return row.rank, -flops, -tokens, row.strongest.figure or 0.0, row.defense

    return sorted(rows, key=place)
