"""Finds the runs, in any board, that affect the verdict on a row."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable

from bench.metrics.comparison import LOWER_REFERENCE
from bench.ranking.board import Board, Result, Row
from bench.ranking.results import is_break
from bench.records.conditions import comparable_across_budgets, victim_of
from bench.records.schema import DefenseUse, PluginUse, Record


class KnownRuns:
    """An index of the boards' results by model, and by defense or secured layers."""

    def __init__(self, boards: Iterable[Board]) -> None:
        self._by_name: dict[Hashable, list[Row]] = defaultdict(list)
        self._by_layers: dict[Hashable, list[Row]] = defaultdict(list)
        for row in (row for board in boards for row in board.rows):
            record = _scored_record(row)
            self._by_name[record.provenance.model_digest, record.defense.name].append(row)
            if any(map(is_break, row.results)) and (layers := plain_layers(record.defense)):
                self._by_layers[record.provenance.model_digest, layers].append(row)

    def against(self, row: Row) -> list[Result]:
        """Return the results of all attacks on the row's defense and victim, whatever their budget and items."""
        return _results(self._rows_like(row))

    def on_same_items(self, row: Row) -> list[Result]:
        """Return the results of `against` that share the row's secured layers, kind of queries and items."""
        return _results(
            other
            for other in self._rows_like(row)
            if comparable_across_budgets(_scored_record(row), _scored_record(other)) and _same_layers(row, other)
        )

    def against_floor(self, row: Row) -> list[Result]:
        """Return the results of all attacks on the row's victim with every weight secured."""
        record = row.records[0]
        rows = self._by_name[record.provenance.model_digest, LOWER_REFERENCE]
        return _results(other for other in rows if victim_of(other.records[0]) == victim_of(record))

    def against_similar(self, row: Row) -> list[Result]:
        """Return the results against similar defenses on the row's model, with the row's base or with none."""
        record = _scored_record(row)
        model = record.provenance.model_digest
        rows = [*self._by_name[model, record.defense.name], *self._by_layers[model, plain_layers(record.defense)]]
        return _results(
            other
            for other in rows
            if victim_of(theirs := _scored_record(other)) in (victim_of(record), (model, None))
            and is_similar(theirs, record.defense, record.profile)
        )

    def _rows_like(self, row: Row) -> list[Row]:
        """Return the rows of the same defense and victim, starting with the row itself."""
        record = row.records[0]
        others = self._by_name[record.provenance.model_digest, record.defense.name]
        return [
            row,
            *(
                other
                for other in others
                if other is not row
                and victim_of(other.records[0]) == victim_of(record)
                and same_defense(other.records[0], record.defense, record.profile)
            ),
        ]


def _results(rows: Iterable[Row]) -> list[Result]:
    return [result for row in rows for result in row.results]


def _scored_record(row: Row) -> Record:
    return max(row.records, key=lambda record: bool(record.scores))


def plain_layers(defense: DefenseUse) -> Hashable:
    """Return a defense's secured layers and share of weights, or None unless securing layers is all that it does."""
    plain = defense.secured_layers and not (defense.releases or defense.changes_output)
    return (tuple(defense.secured_layers), defense.secured_fraction) if plain else None


def is_similar(record: Record, defense: DefenseUse, profile: str) -> bool:
    """Whether a record is of any version of this defense, or of one that secures as much of the same layers."""
    any_version = defense.model_copy(update={"version": record.defense.version})
    layers = plain_layers(defense)
    return same_defense(record, any_version, profile) or bool(layers and layers == plain_layers(record.defense))


def same_defense(record: Record, defense: PluginUse, profile: str) -> bool:
    """Whether a record is of this defense, with the parameters that it has under `profile`.

    Each profile has its own defaults, such as SOLID's number of samples, so across profiles the label decides.
    """
    own = record.defense
    same_label = record.profile != profile and own.label == defense.label
    return (own.name, own.version) == (defense.name, defense.version) and (same_label or own.params == defense.params)


def _same_layers(one: Row, other: Row) -> bool:
    return one.secured_layers == other.secured_layers or not (one.strongest and other.strongest)
