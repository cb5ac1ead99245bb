"""Faster matrix products for CPUs on which PyTorch's default kernels are slow.

On AMD CPUs with AVX-512, float32 products use oneDNN. On CPUs with no 16-bit kernels, 16-bit products are computed in
float32. A float32 model may also keep frozen matrices in 16 bits, which are upcast only during a product.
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
"""The most elements of a weight that are upcast to float32 at a time. A whole head could take gigabytes."""
_onednn_enabled = ContextVar("wanted", default=False)


@cache
def onednn_is_faster() -> bool:
    """Whether oneDNN is faster than PyTorch's default for float32 products, as on AMD CPUs with AVX-512.

    This goes by the CPU's type and not by a timing, so that a machine always rounds the same way.
    """
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not torch.backends.mkldnn.is_available():
        return False
    described = Path("/proc/cpuinfo")
    return described.exists() and "AuthenticAMD" in described.read_text()


@cache
def lacks_kernels(dtype: torch.dtype) -> bool:
    """Whether `dtype` is a 16-bit type for which this CPU has no fast matrix kernels.

    PyTorch then computes one dot product at a time, summed in float32 and rounded once, as `_Float32Product` does.
    """
    if dtype not in (torch.bfloat16, torch.float16) or not torch.backends.mkldnn.is_available():
        return False
    kernels = torch.ops.mkldnn
    return not (kernels._is_mkldnn_bf16_supported if dtype == torch.bfloat16 else kernels._is_mkldnn_fp16_supported)()


def use_fast_linears(net: nn.Module) -> None:
    """Change the class of each `nn.Linear` that would benefit to this module's `Linear`, in place.

    A float32 model still computes exactly as before, except inside `fast_products`.
    """
    mixed = len({weight.dtype for weight in net.parameters()}) > 1
    for module in (module for module in net.modules() if type(module) is nn.Linear):
        large = module.weight.numel() >= SMALLEST_WEIGHT
        if mixed or (large and (onednn_is_faster() or lacks_kernels(module.weight.dtype))):
            module.__class__ = Linear


def can_stay_16_bit(net: nn.Module, name: str) -> bool:
    """Whether the named weight belongs to a plain linear layer, which can keep it in 16 bits for float32 inputs."""
    return type(net.get_submodule(name.removesuffix(".weight"))) in (nn.Linear, Linear)


@contextmanager
def fast_products() -> Iterator[None]:
    """Let `Linear` use oneDNN for float32 products within the block, on CPUs where that is faster."""
    token = _onednn_enabled.set(True)
    try:
        yield
    finally:
        _onednn_enabled.reset(token)


def _is_large_cpu_product(input: Tensor, weight: Tensor) -> bool:
    """Whether a product is on the CPU, in one dtype, and has enough rows for another kernel to be worthwhile."""
    return input.is_cpu and input.dtype == weight.dtype and input.numel() >= FEWEST_ROWS * weight.shape[1]


class Linear(nn.Linear):
    """An `nn.Linear` that uses oneDNN or float32 where that is faster, and accepts a weight of lower precision."""

    def forward(self, input: Tensor) -> Tensor:
        narrower = self.weight.dtype.itemsize < input.dtype.itemsize
        if not (_is_large_cpu_product(input, self.weight) or narrower) or torch.is_autocast_enabled(input.device.type):
            return super().forward(input)
        rows, shape = input.reshape(-1, self.in_features), (*input.shape[:-1], self.out_features)
        if narrower or lacks_kernels(input.dtype):
            return _Float32Product.apply(rows, self.weight, self.bias).view(shape)
        if not (
            _onednn_enabled.get()
            and onednn_is_faster()
            and input.dtype == torch.float32
            and self.weight.numel() >= SMALLEST_WEIGHT
        ):
            return super().forward(input)
        output = _OneDnnProduct.apply(rows, self.weight).view(shape)
        return output if self.bias is None else output + self.bias


def linear(input: Tensor, weight: Tensor) -> Tensor:
    """Compute `F.linear(input, weight)`, in float32 if the CPU has no kernels for their 16-bit dtype."""
    if not (_is_large_cpu_product(input, weight) and lacks_kernels(weight.dtype)) or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(input, weight)
    return _Float32Product.apply(input.reshape(-1, weight.shape[1]), weight, None).view(*input.shape[:-1], -1)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right` for two matrices, with oneDNN if that is faster and neither needs a gradient."""
    plain = all(
        type(matrix) is Tensor and matrix.is_cpu and matrix.dtype == torch.float32 and matrix.numel() >= SMALLEST_WEIGHT
        for matrix in (left, right)
    )
    if not (onednn_is_faster() and plain) or left.requires_grad or right.requires_grad:
        return left @ right
    return _times_transposed(left, right.T)


def _times_transposed(rows: Tensor, matrix: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, matrix, None, "none", [], "")


def _weight_gradient(upstream: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    return torch.mkldnn_linear_backward_weights(upstream.to_mkldnn(), rows.to_mkldnn(), weight, False)[0]


class _OneDnnProduct(torch.autograd.Function):
    """Computes `rows @ weight.T` and its gradients with oneDNN."""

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


def _linear_in_float32(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` in float32, upcasting the matrix a block at a time. The result has the dtype of `rows`."""
    wide, step = rows.float(), max(WIDENED_AT_ONCE // matrix.shape[1], 1)
    output = rows.new_empty(len(rows), len(matrix))
    for start in range(0, len(matrix), step):
        block = slice(start, start + step)
        output[:, block] = nn.functional.linear(
            wide, matrix[block].float(), None if bias is None else bias[block].float()
        )
    return output


class _Float32Product(torch.autograd.Function):
    """Computes a linear layer in float32 without keeping the weight's float32 copy for the backward pass."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return _linear_in_float32(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        for_rows, for_weight, for_bias = ctx.needs_input_grad
        return (
            _linear_in_float32(upstream, weight.T) if for_rows else None,
            _linear_in_float32(upstream.T, rows.T) if for_weight else None,
            upstream.sum(0) if for_bias else None,
        )
