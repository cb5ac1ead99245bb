"""A cell's work in FLOPs, tokens and weights, from the model's shape and what its plugins declare."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from bench.api.needs import offered
from bench.api.plugin import Attack, Defense
from bench.api.workload import Outline, Sketch, Work
from bench.models.anatomy import EMBED, Part
from bench.models.hardware import has_native_bfloat16
from bench.models.size import Shape
from bench.runner.games.rules import Rules, kind_of
from bench.runner.model_setup import budget_of
from bench.runner.settings import Settings


def _speaks_for(plugin: Defense | Attack, declaration: str, work: str) -> bool:
    """A subclass that does other work than its parent is not described by the parent's declaration."""
    return declaration in next(vars(kind) for kind in type(plugin).__mro__ if {declaration, work} & vars(kind).keys())


@dataclass(frozen=True)
class Stretch:
    """A `Work`, within the budget."""

    work: Work
    asked: float
    run: float
    """Tokens, over all epochs."""


@dataclass(frozen=True, eq=False)
class Outlook:
    settings: Settings
    shape: Shape
    device: str
    dtype: str
    defense: Defense
    attack: Attack
    queries: float
    query_length: float
    has_base: bool
    idle: bool = False
    """Assume the cheapest case: the attack trains nothing."""

    @property
    def itemsize(self) -> int:
        return int(getattr(torch, self.dtype).itemsize)

    @property
    def autocast(self) -> bool:
        absent = self.device.startswith("cuda") and not torch.cuda.is_available()
        return self.settings.autocast and (absent or has_native_bfloat16(self.device))

    @cached_property
    def sketch(self) -> Sketch:
        shape, cap = self.shape, self.settings.query_tokens or math.inf
        sizes = (self.queries * self.query_length, self.query_length, cap * self.attack.budget_factor())
        return Sketch(Part(EMBED, shape.layers), shape.layers, shape.width, shape.parameters, *sizes)

    @cached_property
    def outline(self) -> Outline:
        unknown = Outline(None) if self.idle else Outline(self.sketch.whole, changes_outputs=True, releases=True)
        return self._declared_outline or unknown

    @cached_property
    def _declared_outline(self) -> Outline | None:
        return self.defense.outline(self.sketch) if _speaks_for(self.defense, "outline", "protect") else None

    @cached_property
    def _declared_work(self) -> Sequence[Work] | None:
        return self.attack.workload(self.sketch, self.outline) if _speaks_for(self.attack, "workload", "run") else None

    @property
    def declared(self) -> bool:
        """If not, the dearest case is assumed: all is secured, or all is trained."""
        return self._declared_outline is not None and self._declared_work is not None

    @property
    def applies(self) -> bool:
        secured = self.outline.secured
        part = secured is not None and (secured != self.sketch.whole or not self._declared_outline)
        return self.attack.needs <= offered(part=part, release=self.outline.releases, base=self.has_base)

    @property
    def scores_base(self) -> bool:
        return self.has_base and self.rules.makes_copy

    @cached_property
    def rules(self) -> type[Rules]:
        return kind_of(self.attack)

    @cached_property
    def stretches(self) -> list[Stretch]:
        sketch, whole = self.sketch, self.sketch.whole
        works = self._declared_work if self.applies and not self.idle else []
        left = budget_of(self.settings, self.shape).times(self.attack.budget_factor()).flops or math.inf
        found = []
        for work in [Work(sketch.tokens, whole, whole, whole)] if works is None else works:
            asking, running, allowed = self.forward(work.asks), self.training(work), left * work.share
            asked = min(
                work.tokens, allowed / (asking + running), allowed / 2 / asking if work.epochs > 1 else math.inf
            )
            if work.optional and asked < work.tokens:
                continue
            run = min(asked * work.epochs, (allowed - asked * asking) / running) if work.runs else 0
            found.append(Stretch(work, asked, run))
            left -= asked * asking + run * running
        return found

    def layers(self, part: Part | None) -> int:
        return len(range(max(part.first, 0), min(part.last + 1, self.shape.layers))) if part else 0

    def has_head(self, part: Part | None) -> bool:
        return part is not None and part.last == self.shape.layers

    def forward(self, part: Part | None, context: float | None = None) -> float:
        """FLOPs a token; never 0."""
        attention = 2 * self.shape.width * (context or self.query_length)
        return (
            self.layers(part) * (self.shape.layer_flops + attention) + self.has_head(part) * self.shape.head_flops + 1
        )

    def backward_through(self, work: Work) -> Part | None:
        if work.differentiates:
            return work.runs
        return Part(work.trains.first, work.runs.last) if work.trains and work.runs else None

    def training(self, work: Work) -> float:
        return self.forward(work.runs) + self.forward(self.backward_through(work)) + self.forward(work.trains)

    def parameters(self, part: Part | None) -> float:
        outer = self.shape.parameters - self.shape.layers * self.shape.layer_parameters
        return self.layers(part) * self.shape.layer_parameters + (outer if part and part.first == EMBED else 0)
