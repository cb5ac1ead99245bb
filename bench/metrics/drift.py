"""Measures how much two runs of the same cell differ, for `bench regress` and `bench verify`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel

from bench.records.schema import Record

MOST_VARIATION = 0.25
"""The largest `distance` that counts as noise. A run that differs by more can't be used to calibrate tolerances."""
SEED_SPREAD_MARGIN = 2
"""The spread seen across seeds is multiplied by this, because a few seeds seldom show a figure's whole range."""
_EXACT = "price.secured_"
_SHARES = ("recovered", "adr", "utility", "auc", "agreement", "rouge1", "closed")
_SCORES = "scores."
_MEASUREMENTS = ("seconds", "peak_memory")


def figures_of(record: Record) -> dict[str, float | None]:
    """Return, by name, every figure of a record that a rerun should reproduce. Time and memory are left out."""
    found = {**record.metrics, **{f"price.{name}": value for name, value in record.price.items()}}
    found.pop("price.latency_ratio", None)
    found.pop("delta_adr", None)
    found.update({f"cost.{name}": value for name, value in record.cost if name not in _MEASUREMENTS})
    for row, score in record.scores.items():
        found.update({f"{_SCORES}{row}.{model}": getattr(score, model) for model in ("victim", "deployed", "replica")})
    if record.curve:
        found["final_loss"] = fmean(point.loss for point in record.curve[len(record.curve) * 3 // 4 :])
    return found


def is_exact(name: str) -> bool:
    """Whether a rerun must reproduce the figure exactly, as it must the size of what is secured."""
    return name.startswith(_EXACT)


def is_share(name: str) -> bool:
    """Whether the figure is a fraction of items or tokens, which is compared by absolute difference."""
    return name.startswith(_SCORES) or name.endswith(_SHARES)


def figure_category(name: str) -> str:
    """Return the figure's category. Figures of one category vary alike, so their measured variation is pooled."""
    served = name.startswith(("price.", "victim_")) or name.endswith((".victim", ".deployed"))
    return f"{'served model' if served else 'replica'}, {'share' if is_share(name) else 'other'}"


def distance(name: str, one: float | None, other: float | None) -> float:
    """Return how far apart two values of a figure are: absolute for fractions up to 1, and otherwise about relative."""
    if one is None or other is None:
        return 0.0 if one is other else math.inf
    scale = max(abs(one), abs(other))
    return abs(one - other) / (max(scale, 1) if is_share(name) else scale + 0.01)


def cell_mismatch(record: Record, again: Record) -> str | None:
    """Return why the rerun `again` is not the same cell as `record`, or None if it is. Figures are not compared."""

    def plugins(of: Record) -> list[object]:
        return [(use.name, use.params, use.version) for use in (of.defense, of.attack)]

    if again.id != record.id and (again.group, plugins(again)) != (record.group, plugins(record)):
        return f"here this cell has the id {again.id}, and its model, items, settings or a plugin's version differ"
    if again.status != record.status:
        return f"it is {again.status} ({again.reason}), not {record.status}"
    if again.defense.secured_layers != record.defense.secured_layers:
        return f"it secures the layers {again.defense.secured_layers}, not {record.defense.secured_layers}"
    # The hash of a release or a transform covers the defense's source code, which an edit of no consequence changes.
    only_secures = not (again.defense.releases or again.defense.changes_output)
    if only_secures and record.defense.deployment not in (None, again.defense.deployment):
        return f"its deployment has the hash {again.defense.deployment}, not {record.defense.deployment}"
    if again.defense.releases != record.defense.releases:
        return f"defense.releases is {again.defense.releases}, not {record.defense.releases}"
    if [point.label for point in again.milestones] != [point.label for point in record.milestones]:
        return "it has other milestones"
    return None


def disagreements(record: Record, reruns: Sequence[Record]) -> Iterator[str]:
    """Yield a message for each figure that a rerun misses by more than different hardware can explain.

    The first rerun has the record's seed. Any other reruns show how much the figure varies from seed to seed.
    """
    if record.status != "ok":  # The record has no figures, and `cell_mismatch` compares its status.
        return
    stated, found = figures_of(record), [figures_of(again) for again in reruns if again.status == "ok"] or [{}]
    for name in stated:
        low, high = record.intervals.get(name) or record.intervals.get("recovered", (0, 0))
        values = [figures.get(name) for figures in found]
        tolerance = max((high - low) / 2, 0.05) if is_share(name) else 0.25
        seen = [value for value in values if value is not None]
        seed_spread = distance(name, min(seen), max(seen)) if seen else 0
        if distance(name, stated[name], values[0]) > (
            0 if is_exact(name) else tolerance + SEED_SPREAD_MARGIN * seed_spread
        ):
            yield f"{name} is {values[0]}, not {stated[name]}"


class Move(BaseModel):
    """One difference between a cell's result and the regression baseline."""

    cell: str
    what: str
    before: float | str | None = None
    now: float | str | None = None
    tolerance: float | None = None

    @property
    def could_be_rounding(self) -> bool:
        """Whether the difference is small and numeric, so that floating-point rounding could explain it."""
        if not self.tolerance or isinstance(self.before, str) or isinstance(self.now, str):
            return False
        return distance(self.what, self.before, self.now) <= MOST_VARIATION


@dataclass(frozen=True)
class Regression:
    """The result of `bench regress`."""

    records: list[Record]
    moves: list[Move]
    """The differences from the baseline as it was before this run."""
    passed: bool
    written: Path | None
    """The path of the baseline file, if this run updated it."""
