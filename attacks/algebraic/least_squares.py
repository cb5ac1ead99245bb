"""Least squares, charged to the budget."""

import torch
from torch import Tensor

from bench import Meter, matmul


def ridge_cost(rows: int, inputs: int, outputs: int) -> float:
    return 2.0 * rows * inputs * (inputs + outputs) + inputs**2 * (inputs / 3 + 2 * outputs)


def ridge(meter: Meter, inputs: Tensor, outputs: Tensor, penalty: float) -> Tensor:
    """The `[inputs, outputs]` matrix that maps the one to the other best.

    `penalty` is in units of an input's mean square, so it is about how many rows of zeros it weighs as much as.
    """
    meter.charge(ridge_cost(len(inputs), inputs.shape[1], outputs.shape[1]))
    gram, moments = matmul(inputs.T, inputs).double(), matmul(inputs.T, outputs).double()
    # Rounding in float32 leaves the Gram matrix that far from positive.
    gram.diagonal().add_(gram.diagonal().mean() * (penalty / len(inputs) + 1e-5) + 1e-30)
    return torch.linalg.solve(gram, moments).float()


def pseudo_inverse(meter: Meter, matrix: Tensor) -> Tensor:
    """In float64, for a system that has an exact solution."""
    meter.charge(4.0 * max(matrix.shape) * min(matrix.shape) ** 2)
    return torch.linalg.pinv(matrix.double(), rtol=1e-6)
