"""Stored records, with the figures that compare each with the others of its folder."""

from pathlib import Path

from bench.metrics.comparison import compared
from bench.records.schema import Record
from bench.records.store import Store


def stored_record(out: str | Path, id: str) -> Record:
    """`id` may be only its start."""
    store = Store(out)
    others = store.records()
    return compared([store.find(id)], others)[0]


def stored_records(out: str | Path) -> list[Record]:
    records = Store(out).some_records()
    return compared(records, records)
