"""What a board says to someone who must choose a defense. The references are no choice."""

from collections import defaultdict
from typing import NamedTuple

from bench.ranking.board import BROKEN, Board, Result, Row


class Best(NamedTuple):
    row: Row
    strongest: Result
    ties: list[Row]
    """The other rows of its rank, references included."""
    all_broken: bool
    """Whether every ranked defense is."""


def best_defense(board: Board) -> Best | None:
    """None if only references are ranked."""
    rivals = [(row, row.strongest) for row in board.ranked if row.strongest and not row.reference]
    if not rivals:
        return None
    first, strongest = rivals[0]
    ties = [row for row in board.ranked if row is not first and row.rank == first.rank]
    return Best(first, strongest, ties, all(is_broken(result) for _, result in rivals))


def breakers(board: Board) -> dict[str, dict[str, Result]]:
    """By attack and then by defense, each broken defense's worst case, whether or not it is ranked."""
    broken: dict[str, dict[str, Result]] = defaultdict(dict)
    for row in board.rows:
        if row.strongest and not row.reference and is_broken(row.strongest):
            broken[row.strongest.attack][row.defense] = row.strongest
    return dict(broken)


def by_base(board: Board) -> list[tuple[Row, Result]]:
    """Each row that was attacked from the public base, with the strongest such attack. What holds best is first."""
    return sorted(((row, row.from_base) for row in board.rows if row.from_base), key=lambda pair: closed(pair[1]))


def closed(result: Result) -> float:
    """The share of the base's distance from the victim that the attack closes."""
    return result.metrics["base_kl_closed"] or 0.0


def is_broken(result: Result) -> bool:
    return (result.recovered or 0) >= BROKEN
