"""Gathers what the picture and the table of costs show for each victim: one row for each defense."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from bench.metrics.comparison import LOWER_REFERENCE
from bench.ranking.board import Board, Column, Leaderboard, Row
from bench.ranking.rank import by_cost_of_half
from bench.records.tracks import TrackName


@dataclass(frozen=True)
class VictimCosts:
    """One column of the overview, with its defenses ordered by the cost of half."""

    model: str
    """A name that no other victim on the track has."""
    label: str
    """A short name that no other victim has, and that says whether the customer has a base."""
    track: TrackName
    base: str | None
    rows: list[Row]
    boards: list[Board]
    """The tables that the rows come from."""

    @property
    def floor(self) -> Row | None:
        """The row of `fully-secured`, made from a table's floor where a filter or the sources left that row out."""
        if own := next((row for row in self.rows if row.defense == LOWER_REFERENCE), None):
            return own
        board = max(self.boards, key=lambda board: len(board.floor_curve))
        if not (board.floor_curve and board.floor_cost):
            return None
        return Row(
            defense=LOWER_REFERENCE,
            reference=True,
            curve=board.floor_curve,
            cost=board.floor_cost,
            spent=board.floor_cost,
            strongest=board.floor,
            summary="",
            from_base=None,
            secured_layers=[],
            results=[],
        )


def victims_of(found: Leaderboard) -> list[VictimCosts]:
    columns, made = found.overview.columns, []
    models = _numbered([column.model for column in columns], [column.track for column in columns])
    for number, (column, model, label) in enumerate(zip(columns, models, labels(columns), strict=True)):
        cells = {row.defense: cell for row in found.overview.rows if (cell := row.cells[number])}
        own = {id(cell.row) for cell in cells.values()}
        boards = [board for board in found.boards if any(id(row) in own for row in board.rows)]
        # A table names a defense with its version if it has several, and the overview shows only the newest.
        rows = [cell.row.model_copy(update={"defense": defense}) for defense, cell in cells.items()]
        made.append(VictimCosts(model, label, column.track, column.base, sorted(rows, key=by_cost_of_half), boards))
    return made


def labels(columns: Sequence[Column]) -> list[str]:
    """Name each victim briefly. A name keeps its owner or folder where two models would otherwise share it."""
    models = {column.model for column in columns}
    short = Counter(model.rpartition("/")[2] for model in models)
    names = {model: last if short[last := model.rpartition("/")[2]] == 1 else model for model in models}
    texts = [f"{names[column.model]}, {'public base' if column.base else 'no base'}" for column in columns]
    return _numbered(texts, texts)


def _numbered(names: Sequence[str], groups: Sequence[str]) -> list[str]:
    """Add a number to each name that repeats in its group, as two checkpoints of one model do."""
    keys = list(zip(names, groups, strict=True))
    return [
        f"{key[0]} ({keys[: place + 1].count(key)})" if keys.count(key) > 1 else key[0]
        for place, key in enumerate(keys)
    ]
