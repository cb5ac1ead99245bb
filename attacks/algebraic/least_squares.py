"""Least squares, charged to the budget."""

import torch
from torch import Tensor

from bench import Meter, matmul

FITTED_ROWS_A_DIMENSION = 8


def ridge_cost(rows: int, inputs: int, outputs: int) -> float:
    """Return the FLOPs of `ridge` on data of this size."""
    return 2.0 * rows * inputs * (inputs + outputs) + inputs**2 * (inputs / 3 + 2 * outputs)


def ridge(meter: Meter, inputs: Tensor, outputs: Tensor, penalty: float) -> Tensor:
    """Return the `[inputs, outputs]` matrix of a ridge regression of the outputs on the inputs.

    `penalty` is in units of an input's mean square, so it weighs about as much as that many rows of zeros.
    """
    meter.charge(ridge_cost(len(inputs), inputs.shape[1], outputs.shape[1]))
    gram, moments = matmul(inputs.T, inputs).double(), matmul(inputs.T, outputs).double()
    # Rounding in float32 leaves the Gram matrix that far from positive.
    gram.diagonal().add_(gram.diagonal().mean() * (penalty / len(inputs) + 1e-5) + 1e-30)
    return torch.linalg.solve(gram, moments).float()


def pseudo_inverse(meter: Meter, matrix: Tensor) -> Tensor:
    """Return the pseudo-inverse in float64, and charge for it."""
    meter.charge(4.0 * max(matrix.shape) * min(matrix.shape) ** 2)
    return torch.linalg.pinv(matrix.double(), rtol=1e-6)


def predict_rows(
    meter: Meter, rows: Tensor, features: Tensor, known: Tensor, wanted: Tensor, penalty: float = 0.1
) -> Tensor:
    """Predict the `wanted` rows from their features, by a regression on the first of the `known` rows.

    If the budget is too small for that, it predicts their mean. `penalty` is `ridge`'s, for each feature.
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
