"""Faster float32 products on AMD processors with AVX-512, where PyTorch's usual library is slower than oneDNN."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

SMALLEST_WEIGHT, FEWEST_ROWS = 2**16, 64
_wanted = ContextVar("wanted", default=False)


@cache
def pays() -> bool:
    """By the processor and not by a timing, so that a machine always rounds alike."""
    name = str(torch.cpu.get_capabilities().get("cpu_name", ""))
    return (
        "AMD" in name and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    )


def equip(net: nn.Module) -> None:
    """Outside `fast_products` the model computes as before, so scoring rounds as lm-eval does."""
    for module in net.modules() if pays() else ():
        if type(module) is nn.Linear and module.weight.numel() >= SMALLEST_WEIGHT:
            module.__class__ = Linear


@contextmanager
def fast_products() -> Iterator[None]:
    token = _wanted.set(True)
    try:
        yield
    finally:
        _wanted.reset(token)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        plain = (
            input.is_cpu and input.dtype == self.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        )
        if not (_wanted.get() and plain and input.numel() >= FEWEST_ROWS * self.in_features):
            return super().forward(input)
        output = _Product.apply(input.reshape(-1, self.in_features), self.weight).view(*input.shape[:-1], -1)
        return output if self.bias is None else output + self.bias


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two matrices, by the faster library. It is for an optimiser's own products."""
    plain = all(
        type(matrix) is Tensor and matrix.is_cpu and matrix.dtype == torch.float32 and matrix.numel() >= SMALLEST_WEIGHT
        for matrix in (left, right)
    )
    if not (pays() and plain) or left.requires_grad or right.requires_grad:
        return left @ right
    return _times_transposed(left, right.T)


def _times_transposed(rows: Tensor, matrix: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, matrix, None, "none", [], "")


def _weight_gradient(upstream: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    return torch.mkldnn_linear_backward_weights(upstream.to_mkldnn(), rows.to_mkldnn(), weight, False)[0]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return _times_transposed(rows, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        for_rows, for_weight = ctx.needs_input_grad
        if torch.is_grad_enabled():  # oneDNN's products have no derivatives, which a second order would need.
            return upstream @ weight if for_rows else None, upstream.T @ rows if for_weight else None
        return (
            _times_transposed(upstream, weight.T) if for_rows else None,
            _weight_gradient(upstream, rows, weight) if for_weight else None,
        )
