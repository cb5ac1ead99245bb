"""Sorts records into boards, with a row for each defense. Verdicts and ranks are added later."""

from __future__ import annotations

import re
from collections.abc import Sequence

from bench.common.hashing import digest
from bench.metrics.comparison import LOWER_REFERENCE, UPPER_REFERENCE
from bench.ranking.board import Board, Result, Row
from bench.ranking.notes import board_notes
from bench.ranking.results import result_of
from bench.records.conditions import table_of
from bench.records.grouping import grouped, identity_of, means, names_of
from bench.records.schema import COPY, Record
from bench.records.tracks import track_of


def tables(records: Sequence[Record], only: Sequence[str] = ()) -> list[Board]:
    """Build a board for each set of comparable records. `only` lists the attacks that they were filtered to."""
    copies = (record for record in records if record.attack.game == COPY)
    settings = grouped(copies, table_of)
    return [_board(same, only) for group in settings.values() for same in _by_items(group)]


def _by_items(records: list[Record]) -> list[list[Record]]:
    """Split records by the items that were scored. Records without scores join the largest part.

    Paired intervals need identical items, and a file's stated `group` doesn't prove that.
    """
    scored = grouped((r for r in records if r.scores), lambda r: digest({row: i.index for row, i in r.items.items()}))
    most, *others = sorted(scored.values(), key=len, reverse=True) or [[]]
    return [most + [record for record in records if not record.scores], *others]


def _board(records: list[Record], only: Sequence[str]) -> Board:
    records, track = sorted(records, key=lambda record: (record.seed, record.id)), track_of(records[0])
    defenses, attacks = names_of([r.defense for r in records]), names_of([r.attack for r in records])
    order = {name: place for place, name in enumerate(track.attacks)}
    columns = sorted(attacks.values(), key=lambda name: (order.get(re.split("[: ]", name)[0], len(order)), name))
    # Only the newest version of an attack is the standard one, or an old weak one could stand in for it.
    newest = {use.label: use.version for use in sorted((r.attack for r in records), key=lambda use: use.version)}
    rows = []
    for key, own in grouped(records, lambda record: identity_of(record.defense)).items():
        results = [
            result_of(attacks[attack], seeds, attack[0] in order and attack[1] == newest[attack[0]])
            for attack, seeds in grouped(own, lambda record: identity_of(record.attack)).items()
        ]
        rows.append(_row(defenses[key], sorted(results, key=lambda result: columns.index(result.attack))))
    first = max(records, key=lambda record: bool(record.scores))
    floors = (row.strongest for row in rows if row.records[0].defense.name == LOWER_REFERENCE and row.strongest)
    return Board(
        track=track.name,
        **first.model_dump(include={"group", "model", "parameters", "base", "profile", "dtype", "budget"}),
        model_digest=first.provenance.model_digest,
        items={row: score.n for row, score in first.scores.items()},
        attacks=columns,
        only=list(only),
        floor=strongest_of(list(floors)),
        notes=board_notes(records, track),
        rows=rows,
    )


def strongest_of(results: Sequence[Result]) -> Result | None:
    """Return the result that recovers most, and among equals the cheapest."""
    by_cost = sorted((result for result in results if result.curve), key=lambda result: result.curve[-1].flops)
    return max(by_cost, key=lambda result: result.figure or 0.0, default=None)


def _row(name: str, results: list[Result]) -> Row:
    records = [record for result in results for record in result.records]
    # All attacks on one deployment hold the same `price` field, so each seed counts once.
    served = {record.seed: record for record in records if record.status == "ok" and record.scores}.values()
    halves = (result.half for result in results if result.half)
    return Row(
        defense=name,
        summary=records[0].defense.summary,
        reference=records[0].defense.name in (UPPER_REFERENCE, LOWER_REFERENCE),
        strongest=strongest_of(results),
        from_base=strongest_of([result for result in results if result.uses_base]),
        half=min(halves, key=lambda half: (half.flops, half.query_tokens), default=None),
        secured_layers=sorted({layer for record in records for layer in record.defense.secured_layers}),
        price=means([{"secured_fraction": record.defense.secured_fraction, **record.price} for record in served]),
        results=results,
    )
