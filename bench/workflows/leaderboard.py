"""From sources of records to a leaderboard."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from bench.api.registry import Registry, normalise
from bench.errors import InputError, unknown
from bench.metrics.comparison import compared
from bench.ranking.board import Leaderboard
from bench.ranking.collect import check_source
from bench.ranking.entries import standard_matrix
from bench.ranking.games import game_tables
from bench.ranking.migrations import regrouped
from bench.ranking.rank import boards
from bench.records.grouping import grouped
from bench.records.schema import Record
from bench.runner.settings import as_list

log = logging.getLogger(__name__)

RecordSource = str | Path | Record
Names = str | Sequence[str]


def leaderboard(
    sources: RecordSource | Iterable[RecordSource] = "results",
    *,
    models: Names = (),
    defenses: Names = (),
    attacks: Names = (),
) -> Leaderboard:
    """Rank the records of results folders, entries and `published`. A file that fails its checks is left out.

    A filter takes a name, which covers all its parameters, or a whole label such as `solid:epsilon=0.1`.
    """
    given = [sources] if isinstance(sources, str | Path | Record) else list(sources)
    everything = _distinct(regrouped(list(_read(given))))
    if not everything:
        where = ", ".join(str(source) for source in given if not isinstance(source, Record)) or "the sources"
        raise InputError(f"There are no records in {where}. Run `bench run` first, or name a folder with --from.")
    records = _only(everything, "model", as_list(models), lambda r: (r.model, r.model.rpartition("/")[2]))
    records = _only(records, "defense", as_list(defenses), lambda r: (r.defense.name, r.defense.label))
    records = _only(records, "attack", as_list(attacks), lambda r: (r.attack.name, r.attack.label))
    only = as_list(attacks)
    standard = [name for name in standard_matrix()[1] if not only or name in map(normalise, only)]
    peers = grouped(everything, lambda record: record.group)
    return Leaderboard(
        boards=boards([compared(record, peers[record.group]) for record in records], standard, only),
        games=game_tables(records),
    )


def _read(sources: Iterable[RecordSource]) -> Iterator[Record]:
    registry = Registry()
    for source in sources:
        if isinstance(source, Record):
            yield source
            continue
        for checked in check_source(source, registry):
            if checked.problems:
                log.warning("%s is left out: %r. `bench verify` says more.", checked.path, checked.problems[0])
            else:
                yield from checked.records


def _distinct(records: Iterable[Record]) -> list[Record]:
    """Of several records of one cell, a result wins, and then the one that recovers most: the safe side."""
    copies = grouped(records, lambda record: record.id)

    def weight(record: Record) -> tuple[bool, bool, float, str]:
        status = record.status
        return status == "ok", status != "failed", record.metrics.get("recovered") or 0, record.provenance.created

    return [max(copies[id], key=weight) for id in sorted(copies)]


def _only(
    records: list[Record], kind: str, wanted: Sequence[str], names: Callable[[Record], tuple[str, str]]
) -> list[Record]:
    known = {name for record in records for name in names(record)}
    for name in wanted:
        if normalise(name) not in map(normalise, known):
            raise unknown(f"record of the {kind}", name, known)
    keys = set(map(normalise, wanted))
    return [record for record in records if not keys or keys & set(map(normalise, names(record)))]
