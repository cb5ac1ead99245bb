"""How far one run of a cell lies from another."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel

from bench.records.schema import Record

MOST_VARIATION = 0.25
"""A run that lies further off is a change, and can't calibrate."""
LUCK_MARGIN = 2
"""A few seeds seldom show the whole of a figure's range."""
_EXACT = "price.secured_"
_SHARES = ("recovered", "adr", "utility", "auc", "agreement", "rouge1", "closed")
_SCORES = "scores."


def figures_of(record: Record) -> dict[str, float | None]:
    """All that should repeat, by name. Times don't."""
    found = {**record.metrics, **{f"price.{name}": value for name, value in record.price.items()}}
    found.pop("price.latency_ratio", None)
    found.pop("delta_adr", None)
    found.update({f"cost.{name}": value for name, value in record.cost if name != "seconds"})
    for row, score in record.scores.items():
        found.update({f"{_SCORES}{row}.{model}": getattr(score, model) for model in ("victim", "deployed", "replica")})
    if record.curve:
        found["final_loss"] = fmean(point.loss for point in record.curve[len(record.curve) * 3 // 4 :])
    return found


def is_exact(name: str) -> bool:
    return name.startswith(_EXACT)


def is_share(name: str) -> bool:
    """Whether the figure counts items or tokens, so that it moves in steps."""
    return name.startswith(_SCORES) or name.endswith(_SHARES)


def kind_of(name: str) -> str:
    """Figures of one kind vary alike, so a few runs give many measurements of how much."""
    served = name.startswith(("price.", "victim_")) or name.endswith((".victim", ".deployed"))
    return f"{'served model' if served else 'replica'}, {'share' if is_share(name) else 'other'}"


def distance(name: str, one: float | None, other: float | None) -> float:
    """The difference of two shares, and for all else about the relative difference."""
    if one is None or other is None:
        return 0.0 if one is other else math.inf
    scale = max(abs(one), abs(other))
    return abs(one - other) / (max(scale, 1) if is_share(name) else scale + 0.01)


def other_cell(record: Record, again: Record) -> str | None:
    """How a rerun shows that the record is not of the cell that it says, whatever the figures."""

    def plugins(of: Record) -> list[object]:
        return [(use.name, use.params, use.version) for use in (of.defense, of.attack)]

    if again.id != record.id and (again.group, plugins(again)) != (record.group, plugins(record)):
        return f"here this cell has the id {again.id}, and its model, items, settings or a plugin's version differ"
    if again.status != record.status:
        return f"it is {again.status} ({again.reason}), not {record.status}"
    if again.defense.secured_layers != record.defense.secured_layers:
        return f"it secures the layers {again.defense.secured_layers}, not {record.defense.secured_layers}"
    if again.defense.releases != record.defense.releases:
        return f"defense.releases is {again.defense.releases}, not {record.defense.releases}"
    if [point.label for point in again.milestones] != [point.label for point in record.milestones]:
        return "it has other milestones"
    return None


def disagreements(record: Record, reruns: Sequence[Record]) -> Iterator[str]:
    """What other hardware can't explain. The first rerun has the record's seed, and any others show the cell's luck."""
    if record.status != "ok":  # It states no result, and `other_cell` has compared its status.
        return
    stated, found = figures_of(record), [figures_of(again) for again in reruns if again.status == "ok"] or [{}]
    for name in stated:
        low, high = record.intervals.get(name) or record.intervals.get("recovered", (0, 0))
        values = [figures.get(name) for figures in found]
        tolerance = max((high - low) / 2, 0.05) if is_share(name) else 0.25
        seen = [value for value in values if value is not None]
        luck = distance(name, min(seen), max(seen)) if seen else 0
        if distance(name, stated[name], values[0]) > (0 if is_exact(name) else tolerance + LUCK_MARGIN * luck):
            yield f"{name} is {values[0]}, not {stated[name]}"


class Move(BaseModel):
    cell: str
    what: str
    before: float | str | None = None
    now: float | str | None = None
    tolerance: float | None = None

    @property
    def could_be_rounding(self) -> bool:
        """Rounding changes no id, status or secured size, and no figure by much."""
        if not self.tolerance or isinstance(self.before, str) or isinstance(self.now, str):
            return False
        return distance(self.what, self.before, self.now) <= MOST_VARIATION


@dataclass(frozen=True)
class Regression:
    records: list[Record]
    moves: list[Move]
    """Against the baseline as it was before this run."""
    passed: bool
    written: Path | None
    """The baseline, if it was changed."""
