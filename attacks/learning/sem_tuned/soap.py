"""Adam in the eigenbasis of each matrix's gradients (SOAP, Vyas et al., 2024), on its short sides only.

Leaving an MLP's long side alone makes a step cheaper than Muon's, and it needs no bfloat16.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from bench import matmul

MOMENTUM, SQUARES, COVARIANCE = 0.9, 0.95, 0.9


class Soap(torch.optim.Optimizer):
    """The SOAP optimiser. It rotates only those sides of a matrix that are no longer than `longest_side`."""

    def __init__(
        self, weights: Iterable[nn.Parameter] | Iterable[dict[str, Any]], lr: float, longest_side: int
    ) -> None:
        super().__init__(weights, {"lr": lr})
        self.longest_side = longest_side

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.sub_(self._direction(weight.grad, self.state[weight]), alpha=group["lr"])

    def _direction(self, gradient: Tensor, state: dict[str, Any]) -> Tensor:
        if not state:
            sides = [side for side in (0, 1) if gradient.ndim == 2 and gradient.shape[side] <= self.longest_side]
            state.update(step=0, mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient), bases={})
            state["covariances"] = {side: gradient.new_zeros(2 * [gradient.shape[side]]) for side in sides}
        step = state["step"] = state["step"] + 1
        if step < 10 or step % 3 == 0:
            for side, covariance in state["covariances"].items():
                rows = gradient.movedim(side, 0)
                covariance.mul_(COVARIANCE).add_(matmul(rows, rows.T))
        # The bases move quickly at first and slowly later, and finding them is expensive.
        if step in (1, 3, 6, 12) or step % (24 if step < 240 else 48) == 0:
            _refresh(state)
        rotated = _rotate(gradient, state["bases"])
        state["mean"].lerp_(rotated, 1 - MOMENTUM)
        state["square"].mul_(SQUARES).addcmul_(rotated, rotated, value=1 - SQUARES)
        if step == 1 and state["bases"]:  # In its own basis one gradient is mostly zeros, whose signs are noise.
            return torch.zeros_like(gradient)
        scale = (state["square"] / (1 - SQUARES**step)).sqrt_().add_(1e-12).mul_(1 - MOMENTUM**step)
        return _rotate(state["mean"] / scale, {side: basis.T for side, basis in state["bases"].items()})


def _rotate(matrix: Tensor, bases: dict[int, Tensor]) -> Tensor:
    for side, basis in bases.items():
        matrix = matmul(matrix, basis) if side else matmul(basis.T, matrix)
    return matrix


def _refresh(state: dict[str, Any]) -> None:
    """Find new bases, and carry Adam's moments over to them."""
    for side, covariance in state["covariances"].items():
        identity = torch.eye(len(covariance), device=covariance.device)
        basis = torch.linalg.eigh(covariance / covariance.trace().clamp_min(1e-30) + 1e-9 * identity).eigenvectors
        if side in state["bases"]:
            change = matmul(state["bases"][side].T, basis)
            state["mean"] = _rotate(state["mean"], {side: change})
            state["square"] = _rotate(state["square"], {side: change.square()})
        state["bases"][side] = basis
