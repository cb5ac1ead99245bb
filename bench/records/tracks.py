"""The two questions that a leaderboard answers, by what the customer has besides the deployment."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from bench.common.files import shipped
from bench.common.yaml_files import read_yaml
from bench.records.schema import Record

TrackName = Literal["private", "base"]
RECOVERED, TUNING_RECOVERED, KL_CLOSED = "recovered", "tuning_recovered", "base_kl_closed"
BROKEN = 0.5
"""A defense is broken once an attack recovers this much."""
FALLEN = 0.9
"""`auto` stops once an attack recovers this much."""


@dataclass(frozen=True)
class Track:
    name: TrackName
    has: str
    """What the customer has besides the deployment."""
    copied: str
    """What its figure is a share of."""
    figure: str
    config: str
    """The shipped matrix of its standard defenses and attacks."""

    @cached_property
    def matrix(self) -> dict[str, Any]:
        return dict(read_yaml(shipped("matrices")[self.config]))

    @property
    def attacks(self) -> list[str]:
        """The cheapest first."""
        return list(self.matrix["attacks"])

    @property
    def defenses(self) -> list[str]:
        return list(self.matrix["defenses"])


PRIVATE = Track("private", "no public base of this model", "the model", RECOVERED, "standard")
BASE = Track("base", "the public model that it was tuned from", "the tuning", TUNING_RECOVERED, "base")
TRACKS = {track.name: track for track in (PRIVATE, BASE)}


def track_of(record: Record) -> Track:
    return BASE if record.base else PRIVATE


def measure_of(record: Record) -> str:
    """The metric that the record is judged by. One with no `tuning` has only the KL on the fidelity text."""
    return KL_CLOSED if record.base and not record.tuning else track_of(record).figure


def figure_of(record: Record) -> float | None:
    return record.metrics.get(measure_of(record))
