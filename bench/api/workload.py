"""What plugins may tell `bench plan` about the work that they will cause. None of it bears on a result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bench.models.anatomy import Part


@dataclass(frozen=True)
class Sketch:
    """The model and the queries, as far as they are known with no weights."""

    whole: Part
    layers: int
    width: int
    parameters: int
    tokens: float
    """Of all the queries within the query cap."""
    query_length: float
    query_cap: float


@dataclass(frozen=True)
class Outline:
    """What a defense will probably do."""

    secured: Part | None
    """The blocks that it touches."""
    calibration_tokens: float = 0
    """How many it runs through the model."""
    changes_outputs: bool = False
    slowdown: float = 1.0
    releases: bool = False
    redraws: Part | None = None
    """The most that one call of `Context.loss` redraws. It holds a layer of them at a time, in float32."""


@dataclass(frozen=True)
class Work:
    """A stretch of an attack. The FLOP cap cuts it short as it would a `Stage`."""

    tokens: float
    asks: Part | None = None
    """What of the served model each token runs through, once."""
    runs: Part | None = None
    """What of the replica it runs through, in each epoch."""
    trains: Part | None = None
    epochs: float = 1
    step_tokens: float = 1024
    share: float = 1.0
    optimizer_flops: float = 0
    """Of a step, for each trained weight, beyond AdamW's."""
    kept_values: float = 0
    """How many numbers the attack itself holds for each token, until its end."""
    generates: bool = False
    """The tokens are written one at a time."""
    offers: bool = False
    """The replica is scored at its end."""
    differentiates: bool = False
    """Gradients go back through all that it runs, whatever it trains."""
    optional: bool = False
    """It is left out unless its share of the budget pays for all of it."""
