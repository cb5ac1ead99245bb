"""Faster products on the processors where PyTorch's own choice is slow.

On AMD processors with AVX-512, oneDNN is faster in float32. Where it has no 16-bit kernels, float32 stands in for them.
A float32 network may also hold frozen matrices in 16 bits, each of which is widened only while it multiplies.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

SMALLEST_WEIGHT, FEWEST_ROWS = 2**16, 64
WIDENED_AT_ONCE = 2**24
"""Of a weight's entries. A whole head in float32 could take gigabytes."""
_wanted = ContextVar("wanted", default=False)


@cache
def pays() -> bool:
    """By the processor and not by a timing, so that a machine always rounds alike."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not torch.backends.mkldnn.is_available():
        return False
    described = Path("/proc/cpuinfo")
    return described.exists() and "AuthenticAMD" in described.read_text()


@cache
def lacks_kernels(dtype: torch.dtype) -> bool:
    """PyTorch then takes one dot product at a time, summed in float32 and rounded once, as `_WidenedProduct`'s are."""
    if dtype not in (torch.bfloat16, torch.float16) or not torch.backends.mkldnn.is_available():
        return False
    kernels = torch.ops.mkldnn
    return not (kernels._is_mkldnn_bf16_supported if dtype == torch.bfloat16 else kernels._is_mkldnn_fp16_supported)()


def equip(net: nn.Module) -> None:
    """Outside `fast_products` a float32 model computes as a stock one does."""
    mixed = len({weight.dtype for weight in net.parameters()}) > 1
    for module in (module for module in net.modules() if type(module) is nn.Linear):
        large = module.weight.numel() >= SMALLEST_WEIGHT
        if mixed or (large and (pays() or lacks_kernels(module.weight.dtype))):
            module.__class__ = Linear


def widens(net: nn.Module, name: str) -> bool:
    """Whether this matrix, once equipped, multiplies float32 inputs even if it has 16 bits."""
    return type(net.get_submodule(name.removesuffix(".weight"))) in (nn.Linear, Linear)


@contextmanager
def fast_products() -> Iterator[None]:
    token = _wanted.set(True)
    try:
        yield
    finally:
        _wanted.reset(token)


def _is_plain(input: Tensor, weight: Tensor) -> bool:
    """On the CPU, in one dtype, and with rows enough to pay for another kernel."""
    return input.is_cpu and input.dtype == weight.dtype and input.numel() >= FEWEST_ROWS * weight.shape[1]


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        narrower = self.weight.dtype.itemsize < input.dtype.itemsize
        if not (_is_plain(input, self.weight) or narrower) or torch.is_autocast_enabled(input.device.type):
            return super().forward(input)
        rows, shape = input.reshape(-1, self.in_features), (*input.shape[:-1], self.out_features)
        if narrower or lacks_kernels(input.dtype):
            return _WidenedProduct.apply(rows, self.weight, self.bias).view(shape)
        if not (_wanted.get() and pays() and input.dtype == torch.float32 and self.weight.numel() >= SMALLEST_WEIGHT):
            return super().forward(input)
        output = _Product.apply(rows, self.weight).view(shape)
        return output if self.bias is None else output + self.bias


def linear(input: Tensor, weight: Tensor) -> Tensor:
    """For a matrix that is no `nn.Linear`'s. It widens where `Linear` would for want of 16-bit kernels."""
    if not (_is_plain(input, weight) and lacks_kernels(weight.dtype)) or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(input, weight)
    return _WidenedProduct.apply(input.reshape(-1, weight.shape[1]), weight, None).view(*input.shape[:-1], -1)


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


def _widened(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    wide, step = rows.float(), max(WIDENED_AT_ONCE // matrix.shape[1], 1)
    output = rows.new_empty(len(rows), len(matrix))
    for start in range(0, len(matrix), step):
        block = slice(start, start + step)
        output[:, block] = nn.functional.linear(
            wide, matrix[block].float(), None if bias is None else bias[block].float()
        )
    return output


class _WidenedProduct(torch.autograd.Function):
    """Autograd alone would keep each weight's float32 copy until the backward pass."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return _widened(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        for_rows, for_weight, for_bias = ctx.needs_input_grad
        return (
            _widened(upstream, weight.T) if for_rows else None,
            _widened(upstream.T, rows.T) if for_weight else None,
            upstream.sum(0) if for_bias else None,
        )
