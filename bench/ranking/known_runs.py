"""Finding every run that bears on a row, in any table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable

from bench.metrics.comparison import LOWER_REFERENCE
from bench.ranking.board import Board, Result, Row
from bench.ranking.tables import victim_of
from bench.records.schema import PluginUse, Record


class KnownRuns:
    """An index of the boards' results by victim and defense."""

    def __init__(self, boards: Iterable[Board]) -> None:
        self._rows: dict[Hashable, list[Row]] = defaultdict(list)
        for row in (row for board in boards for row in board.rows):
            record = row.records[0]
            self._rows[victim_of(record), record.defense.name].append(row)

    def against(self, row: Row) -> list[Result]:
        """The results of all attacks on the row's defense and victim, whatever their budget and items."""
        return [result for other in self._rows_like(row) for result in other.results]

    def on_same_items(self, row: Row) -> list[Result]:
        """Those results that met the same secured layers and were scored on the row's items, whatever their budget."""
        rows = (other for other in self._rows_like(row) if _same_items(row, other) and _same_layers(row, other))
        return [result for other in rows for result in other.results]

    def against_floor(self, row: Row) -> list[Result]:
        """The results of all attacks on the row's victim with every weight secured."""
        rows = self._rows[victim_of(row.records[0]), LOWER_REFERENCE]
        return [result for other in rows for result in other.results]

    def _rows_like(self, row: Row) -> list[Row]:
        """The row itself comes first."""
        record = row.records[0]
        others = (other for other in self._rows[victim_of(record), record.defense.name] if other is not row)
        return [row, *(other for other in others if same_defense(other.records[0], record.defense, record.profile))]


def same_defense(record: Record, defense: PluginUse, profile: str) -> bool:
    """Whether a record is of this defense, as it is set under `profile`.

    Each profile has its own defaults, such as SOLID's number of samples, so across profiles the label decides.
    """
    own = record.defense
    same_label = record.profile != profile and own.label == defense.label
    return (own.name, own.version) == (defense.name, defense.version) and (same_label or own.params == defense.params)


def _same_layers(one: Row, other: Row) -> bool:
    return one.secured_layers == other.secured_layers or not (one.strongest and other.strongest)


def _same_items(one: Row, other: Row) -> bool:
    """A cell that didn't finish has no scores, so it is matched by the hashes of its data."""
    ours, theirs = (max(row.records, key=lambda record: bool(record.scores)) for row in (one, other))
    if ours.scores and theirs.scores:
        return _items(ours) == _items(theirs)
    return ours.provenance.data == theirs.provenance.data


def _items(record: Record) -> Hashable:
    tasks = frozenset((task, score.prompts, score.metric, score.n) for task, score in record.scores.items())
    return tasks, record.tuning and record.tuning.texts
