"""Optimiser factories for `train`."""

from collections.abc import Callable

import torch
from torch import nn

OptimizerFactory = Callable[[dict[str, nn.Parameter]], torch.optim.Optimizer]


def adamw(lr: float, weight_decay: float = 0.0) -> OptimizerFactory:
    return lambda weights: torch.optim.AdamW(weights.values(), lr=lr, weight_decay=weight_decay, fused=True)
