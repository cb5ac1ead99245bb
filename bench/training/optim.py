"""Optimisers and learning-rate schedules for `train`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

OptimizerFactory = Callable[[dict[str, nn.Parameter]], torch.optim.Optimizer]
Decay = Literal["cosine", "linear", "trapezoid", "constant"]
"""A trapezoid holds the full rate for the first 40% of the steps, and then falls linearly."""


@dataclass(frozen=True)
class Schedule:
    """A learning-rate schedule, which `train` stretches over as many steps as the data and the budget allow."""

    shape: Decay = "cosine"
    warmup: int = 0
    """Steps of linear warm-up, cut to a tenth of the stage where the stage is short."""

    def factor(self, done: int, total: float) -> float:
        """Return the fraction of the full learning rate to use after `done` of `total` steps."""
        warmup = min(self.warmup, total / 10)
        if done < warmup:
            return done / warmup
        past = min((done - warmup) / (total - warmup), 1.0)
        cosine, trapezoid = (1 + math.cos(math.pi * past)) / 2, min((1 - past) / 0.6, 1.0)
        return {"cosine": cosine, "linear": 1 - past, "trapezoid": trapezoid, "constant": 1.0}[self.shape]


def adamw(lr: float, weight_decay: float = 0.0) -> OptimizerFactory:
    """Return a factory of AdamW optimisers, for a stage's `optimizer`."""
    return lambda weights: torch.optim.AdamW(weights.values(), lr=lr, weight_decay=weight_decay, fused=True)
