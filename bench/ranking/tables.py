"""Sorts records into boards, with a row for each defense. Verdicts, curves and ranks are added later."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence

from bench.metrics.comparison import LOWER_REFERENCE, UPPER_REFERENCE
from bench.metrics.warnings import LOW_RANK
from bench.ranking.board import Board, Result, Row
from bench.ranking.notes import board_notes
from bench.ranking.results import price_of, records_of, result_of, strongest_of
from bench.records.conditions import conditions_of, split_into_tables
from bench.records.grouping import grouped, identity_of, names_of
from bench.records.schema import COPY, PluginUse, Record
from bench.records.tracks import track_of
from bench.runner.budgets import size


def tables(records: Sequence[Record], only: Sequence[str] = ()) -> list[Board]:
    """Build a board for each victim, base and set of items. `only` lists the attacks that they were filtered to."""
    copies = [record for record in records if record.attack.game == COPY]
    boards, seen = [_board(table, only) for table in split_into_tables(copies)], Counter[str]()
    for board in boards:  # Records of one group may differ in their held-out texts, and then make several boards.
        seen[board.group] += 1
        board.group += f"-{seen[board.group]}" * (seen[board.group] > 1)
    return boards


def _board(records: list[Record], only: Sequence[str]) -> Board:
    records = sorted(records, key=lambda record: (size(record.budget), record.seed, record.id))
    track = track_of(records[0])
    defense_of, attack_of = _naming(records, lambda r: r.defense), _naming(records, lambda r: r.attack)
    order = {name: place for place, name in enumerate(track.attacks)}
    attacks = sorted(set(map(attack_of, records)), key=lambda n: (order.get(re.split("[: ]", n)[0], len(order)), n))
    # Only the newest version of an attack is the standard one, or an old weak one could stand in for it.
    newest = {use.label: use.version for use in sorted((r.attack for r in records), key=lambda use: use.version)}
    rows = []
    for defense, own in grouped(records, defense_of).items():
        results = [
            result_of(attack, seeds, (use := seeds[0].attack).label in order and use.version == newest[use.label])
            for (attack, _), seeds in grouped(own, lambda record: (attack_of(record), _run_key(record))).items()
        ]
        rows.append(_row(defense, sorted(results, key=lambda result: attacks.index(result.attack))))
    first = max(records, key=lambda record: bool(record.scores))
    budgets = list(dict.fromkeys(record.budget for record in records))
    return Board(
        track=track.name,
        **first.model_dump(include={"group", "model", "parameters", "base"}),
        model_digest=first.provenance.model_digest,
        profile=_listed(record.profile for record in records),
        dtype=_listed(record.dtype for record in records),
        budget=budgets[-1],
        budgets=budgets,
        items={row: score.n for row, score in first.scores.items()},
        attacks=attacks,
        only=list(only),
        notes=board_notes(records, track),
        rows=rows,
    )


def _run_key(record: Record) -> Hashable:
    """Return what the seeds of one attack's run share. A run with low-rank updates is another, weaker one."""
    return conditions_of(record), LOW_RANK in record.warnings


def _naming(records: Sequence[Record], plugin: Callable[[Record], PluginUse]) -> Callable[[Record], str]:
    """Return a function that names a record's plugin, so that different plugins have different names.

    Each profile has its own defaults, so parameters tell two plugins of one label apart only within a profile.
    """
    identities = {id(record): identity_of(plugin(record)) for record in records}
    variants = {(record.profile, *identities[id(record)]) for record in records}
    clashing = {key[1:] for key, count in Counter(variant[:3] for variant in variants).items() if count > 1}
    keys = {place: key if key[:2] in clashing else (*key[:2], "") for place, key in identities.items()}
    names = names_of(keys.values())
    return lambda record: names[keys[id(record)]]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(set(names)))


def _row(name: str, results: list[Result]) -> Row:
    records = records_of(results)
    prices = map(price_of, grouped(records, conditions_of).values())
    return Row(
        defense=name,
        summary=records[0].defense.summary,
        reference=records[0].defense.name in (UPPER_REFERENCE, LOWER_REFERENCE),
        strongest=strongest_of(results),
        from_base=strongest_of([result for result in results if result.uses_base]),
        secured_layers=sorted({layer for record in records for layer in record.defense.secured_layers}),
        price=max(prices, key=len),  # Later formats measure more of it.
        results=results,
    )
