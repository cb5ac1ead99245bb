"""Least squares, charged to the budget."""

import torch
from torch import Tensor

from bench import Meter, matmul

FITTED_ROWS_A_DIMENSION = 8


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


def predict_rows(
    meter: Meter, rows: Tensor, features: Tensor, known: Tensor, wanted: Tensor, penalty: float = 0.1
) -> Tensor:
    """The `wanted` rows, by a regression of the first `known` ones on their features, or their mean if that is dear.

    `penalty` is `ridge`'s, for each feature.
    """
    known = known[: FITTED_ROWS_A_DIMENSION * rows.shape[1]]
    middle, (inputs, outputs) = rows[known].mean(0), (features.shape[1], rows.shape[1])
    applying = 2.0 * len(wanted) * inputs * outputs
    if not len(wanted) or applying + ridge_cost(len(known), inputs, outputs) > meter.flops_left / 2:
        return middle.expand(len(wanted), -1)
    centre = features[known].mean(0)
    slope = ridge(meter, features[known] - centre, rows[known] - middle, penalty * inputs)
    meter.charge(applying)
    return middle + (features[wanted] - centre) @ slope
