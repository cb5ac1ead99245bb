"""Defines the leaderboard's two tracks: `base` if the customer has the victim's public base model, else `private`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from bench.common.files import builtin_configs
from bench.common.yaml_files import read_yaml
from bench.records.schema import Record
from bench.records.suites import SUITE, SUITES

TrackName = Literal["private", "base"]
RECOVERED, TUNING_RECOVERED, KL_CLOSED = "recovered", "tuning_recovered", "base_kl_closed"
BROKEN = 0.5
"""A defense is broken once an attack recovers this share."""
AUTO_STOP = 0.9
"""`--attack auto` tries no further attack once one recovers this share."""


@dataclass(frozen=True)
class Track:
    """One track of the leaderboard, with the metric that it is judged by and its standard defenses and attacks."""

    name: TrackName
    has: str
    """A phrase for reports that says what the customer has besides the deployment."""
    copied: str
    """A phrase for reports that says what the attacker copies: "the model" or "the tuning"."""
    figure: str
    config: str
    """The name of the shipped matrix that runs the track's standard attacks against its standard defenses."""

    @cached_property
    def matrix(self) -> dict[str, Any]:
        return dict(read_yaml(builtin_configs("matrices")[self.config]))

    @property
    def attacks(self) -> list[str]:
        """The attacks that the track requires (its standard attacks), the cheapest first."""
        return list(SUITES[SUITE][self.name])

    @property
    def defenses(self) -> list[str]:
        return list(self.matrix["defenses"])


PRIVATE = Track("private", "no public base of this model", "the model", RECOVERED, "standard")
BASE = Track("base", "the public model that it was tuned from", "the tuning", TUNING_RECOVERED, "base")
TRACKS = {track.name: track for track in (PRIVATE, BASE)}


def track_of(record: Record) -> Track:
    return BASE if record.base else PRIVATE


def measure_of(record: Record) -> str:
    """Return the name of the metric by which the record is judged.

    A record with a base but no `tuning` has only the KL on the fidelity text.
    """
    return KL_CLOSED if record.base and not record.tuning else track_of(record).figure


def figure_of(record: Record) -> float | None:
    """Return the share that the record's attack recovered, in the metric by which it is judged."""
    return record.metrics.get(measure_of(record))
