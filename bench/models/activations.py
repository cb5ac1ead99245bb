"""SiLU and GELU activations and their Taylor coefficients. Each has the form x * gate(x), with a gate from 0 to 1."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

Activation = Literal["silu", "gelu", "gelu-tanh", "gelu-quick"]

BY_CLASS: dict[str, Activation] = {
    **dict.fromkeys(["SiLU", "SiLUActivation"], "silu"),
    **dict.fromkeys(["GELU", "GELUActivation"], "gelu"),
    **dict.fromkeys(["GELUTanh", "NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation"], "gelu-tanh"),
    "QuickGELUActivation": "gelu-quick",
}
"""The activation that each module class of torch and transformers computes, keyed by class name."""

_TANH = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u).
_SIGMOID_OF = {"silu": (1.0, 0.0), "gelu-tanh": (_TANH, _TANH * 0.044715), "gelu-quick": (1.702, 0.0)}
"""The coefficients (p, q) of each activation whose gate has the form sigmoid(p x + q x^3)."""


def activate(activation: Activation, x: Tensor) -> Tensor:
    """Apply the named activation function to `x`."""
    if activation == "gelu-quick":
        return x * torch.sigmoid(1.702 * x)
    return silu(x) if activation == "silu" else gelu(x, approximate="none" if activation == "gelu" else "tanh")


def taylor_coefficients(activation: Activation, x: Tensor, order: int) -> Tensor:
    """Return the activation's Taylor coefficients at `x`, Act^(n)(x) / n! for n = 0 to `order`, on a new first axis.

    They are float64, and stay accurate for large |x|.
    """
    x = x.double()
    gate = _normal_series(x, order) if activation == "gelu" else _sigmoid_series(x, order, *_SIGMOID_OF[activation])
    return torch.stack([x * gate[n] + (gate[n - 1] if n else 0) for n in range(order + 1)])


def _normal_series(x: Tensor, order: int) -> list[Tensor]:
    """Return the Taylor coefficients of the normal CDF at `x`, using its density's equation f' = -x f."""
    density = [torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)]
    for n in range(1, order):
        density.append(-(x * density[n - 1] + (density[n - 2] if n > 1 else 0)) / n)
    return [torch.erfc(-x / math.sqrt(2)) / 2, *(density[n - 1] / n for n in range(1, order + 1))]


def _sigmoid_series(x: Tensor, order: int, p: float, q: float) -> list[Tensor]:
    """Return the Taylor coefficients of s = sigmoid(u) with u = p x + q x^3, using s' = s (1 - s) u'."""
    u = p * x + q * x**3
    slope: list[Tensor | float] = [p + 3 * q * x * x, 6 * q * x, 3 * q] if q else [p]
    s, rest, product, zero = [torch.sigmoid(u)], [torch.sigmoid(-u)], [], torch.zeros_like(x)
    for n in range(order):
        product.append(sum((s[k] * rest[n - k] for k in range(n + 1)), zero))
        s.append(sum((product[n - k] * term for k, term in enumerate(slope[: n + 1])), zero) / (n + 1))
        rest.append(-s[-1])
    return s
