"""What plugins may say about the work that they will cause. None of it bears on a result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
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

    def single_layers(self) -> list[Outline]:
        """The first layer secured, and the last."""
        return [Outline(replace(self.whole, first=layer, last=layer)) for layer in (0, self.layers - 1)]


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
    least_step_tokens: float | None = None
    """If it makes its steps smaller to fit a small budget, their least size."""


@dataclass(frozen=True)
class Sizes:
    """What is known before any weight is loaded. A missing cap is infinite."""

    queries: float
    """How many queries there are within the query cap."""
    query_length: float
    model_passes: float
    """How many tokens the FLOP cap would carry forward through the whole model."""
    layer_passes: float
    """And through one decoder layer."""
    sketch: Sketch

    def cost(self, part: Part | None) -> float:
        """The share of the FLOP cap that one token's forward pass through a part takes."""
        if part is None:
            return 0.0
        layers = self.sketch.layers
        head = 1 / self.model_passes - layers / self.layer_passes if part.last == layers else 0
        return len(range(max(part.first, 0), min(part.last + 1, layers))) / self.layer_passes + head


def steps_of(works: Sequence[Work], sizes: Sizes) -> tuple[float, float] | None:
    """By the query cap and by the FLOP cap, of the replica that gets fewest. None if nothing is trained."""
    replicas, by_tokens, by_flops, left = [], 0.0, 0.0, 1.0
    for work in works:
        if work.trains and work.runs:
            step = work.least_step_tokens or work.step_tokens
            back = replace(work.runs, first=work.trains.first)
            each = sum(map(sizes.cost, (work.asks, work.runs, back, work.trains)))
            by_tokens += work.tokens * work.epochs / step
            by_flops += left * work.share / each / step if each else math.inf
            left *= 1 - work.share
        if by_tokens and (work.offers or work is works[-1]):
            replicas.append((by_tokens, by_flops))
            by_tokens = by_flops = 0.0
    return min(replicas, key=min, default=None)
