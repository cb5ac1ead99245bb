"""Figures that need more than one cell. They are worked out whenever records are shown, and never stored."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bench.api.record import COPY, Interval, PluginUse, Record
from bench.scoring.ratios import Paired, recovered_interval
from bench.scoring.tables import paired

UPPER_REFERENCE, LOWER_REFERENCE = "none", "fully-secured"
STAND_IN = "ft-all"
"""The attack whose result on the lower reference counts where another doesn't apply to it."""


def compared(record: Record, others: Sequence[Record]) -> Record:
    """The record with its delta ADR, and a warning if an attack with less access beat it."""
    if record.status != "ok" or record.attack.game != COPY:
        return record
    peers = [other for other in others if (other.group, other.seed) == (record.group, record.seed)]
    peers = [other for other in peers if other.attack.game == COPY]
    warnings = list(record.warnings)
    if any(_beats(other, record) for other in peers):
        warnings.append("weaker_attack_won")
    metrics = {**record.metrics, "delta_adr": _delta_adr(record, peers)}
    return record.model_copy(update={"metrics": metrics, "warnings": warnings})


def _delta_adr(record: Record, peers: Sequence[Record]) -> float | None:
    floors = [other for other in peers if other.defense.name == LOWER_REFERENCE and other.status == "ok"]
    if "part" in record.attack.needs or "release" in record.attack.needs:
        floor = next((other for other in floors if other.attack.label == STAND_IN), None)
    else:
        floor = next((other for other in floors if _same(other.attack, record.attack)), None)
    ours, theirs = record.metrics.get("adr"), floor.metrics.get("adr") if floor else None
    return None if ours is None or theirs is None else ours - theirs


def _same(one: PluginUse, other: PluginUse) -> bool:
    return (one.name, one.params, one.version) == (other.name, other.params, other.version)


def _beats(other: Record, record: Record) -> bool:
    rival = other.status == "ok" and other.scores and _same(other.defense, record.defense)
    if not rival or not _access(other) < _access(record):
        return False
    lead = lead_over([other], [record])
    return lead is not None and lead[0] > 0


def _access(record: Record) -> set[str]:
    """Whoever sees a secured part's outputs can compute the logits."""
    needs = set(record.attack.needs)
    return needs | {"logits"} if "part" in needs else needs


def recovered_over_seeds(records: Sequence[Record]) -> Interval | None:
    """The interval, over items, of the mean `recovered` of one cell's seeds."""
    return recovered_interval(_mean_rows(records, records[0]))


def lead_over(records: Sequence[Record], others: Sequence[Record]) -> Interval | None:
    """The interval of how much more one cell's seeds recover than another's, on the same items."""
    rows = zip(_mean_rows(records, records[0]), _mean_rows(others, records[0]), strict=True)
    return recovered_interval([replace(ours, baseline=theirs.model) for ours, theirs in rows])


def _mean_rows(records: Sequence[Record], like: Record) -> list[Paired]:
    """On another machine the victim may fall on the other side of chance, so one record says which rows count."""
    rows = zip(*(paired(like.scores, record.items) for record in records), strict=True)
    return [replace(same[0], model=np.mean([row.model for row in same], 0)) for same in rows]
