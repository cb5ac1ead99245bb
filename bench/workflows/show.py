"""`bench show`: reads stored records, and adds the metrics that compare each with the others in its folder."""

from pathlib import Path

from bench.metrics.comparison import compared
from bench.ranking.old_formats import upgraded_alone
from bench.records.schema import Record
from bench.records.store import Store


def stored_record(out: str | Path, id: str) -> Record:
    """Return the stored record whose id is, or starts with, `id`."""
    store = Store(out)
    others = map(upgraded_alone, store.records())
    return compared([upgraded_alone(store.find(id))], others)[0]


def stored_records(out: str | Path) -> list[Record]:
    records = list(map(upgraded_alone, Store(out).some_records()))
    return compared(records, records)
