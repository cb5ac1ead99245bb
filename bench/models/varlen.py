"""Attention on a row of packed queries with FlashAttention's variable-length kernel, which PyTorch ships.

The kernel needs no padding and no mask, and plans nothing for a new shape. It runs on GPUs, in 16 bits. It takes the
place of transformers' `sdpa` attention, so a model with ALiBi or a soft cap never uses it.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from bench.models.batch import upload

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Segments:
    """The queries of one packed row. A layer is given it as its attention mask, and hands it on to `_attend`."""

    offsets: Tensor
    """Where each query starts, and where the last one ends, as int32."""
    longest: int
    window: int | None = None
    """How many tokens a token attends to, itself included, if that is fewer than the longest query has."""

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> Segments:
        return cls(upload(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device), max(lengths))


def compute_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which a model of this dtype multiplies, which autocast may change."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else dtype


@contextmanager
def varlen_attention(segments: Segments) -> Iterator[None]:
    """Make transformers' `sdpa` attention run on these segments within the block."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    def mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Segments:
        if use_vmap:
            raise ValueError("The model adds a rule of its own to the causal mask.")
        return replace(segments, window=local_size) if local_size and local_size < segments.longest else segments

    with _as_sdpa(ALL_MASK_ATTENTION_FUNCTIONS, mask), _as_sdpa(ALL_ATTENTION_FUNCTIONS, _attend):
        yield


@contextmanager
def _as_sdpa(interface: MutableMapping[str, Any], function: Callable[..., Any]) -> Iterator[None]:
    usual, interface["sdpa"] = interface["sdpa"], function
    try:
        yield
    finally:
        del interface["sdpa"]  # This uncovers the registered function.
        if interface["sdpa"] is not usual:
            interface["sdpa"] = usual


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Segments, **options: Any
) -> tuple[Tensor, None]:
    """Compute what `sdpa_attention_forward` does, for `[1, heads, tokens, size]` tensors."""
    if options.get("position_bias") is not None or options.get("softcap") is not None or options.get("dropout"):
        raise ValueError("The variable-length kernel computes only plain causal attention.")
    dtype = compute_dtype(value.device, value.dtype)
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(dtype).contiguous() for tensor in (query, key, value))
    return _flash(query, key, value, attention_mask, options.get("scaling"))[None], None


def _flash(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None) -> Tensor:
    """Run causal attention on `[tokens, heads, size]` tensors. Several heads of `query` may share one of `key`.

    `torch.nn.attention.varlen` wraps the same operator, but its arguments differ between the versions that we support.
    """
    offsets, longest = segments.offsets, segments.longest
    window = {} if segments.window is None else {"window_size_left": segments.window - 1, "window_size_right": 0}
    return torch.ops.aten._flash_attention_forward(
        query, key, value, offsets, offsets, longest, longest, 0.0, True, False, scale=scale, **window
    )[0]


@cache
def kernel_is_right(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether the device has the kernel, and its output and gradients are those of plain attention on a CPU."""
    if fault := _fault(device, dtype, head_size):
        log.info("Training uses masked attention, which is slower than the variable-length kernel. %s", fault)
    return not fault


def _fault(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """Return why the kernel can't be used, or None if it can."""
    lengths, window, scale = [9, 1, 6], 4, 0.5 / head_size**0.5
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.randn(sum(lengths), heads, head_size, generator=generator).to(dtype) for heads in (4, 2, 2, 4)]
    query_of = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    allowed = (query_of[:, None] == query_of).tril()

    def plain(mask: Tensor, *tensors: Tensor) -> Tensor:
        query, key, value = (tensor.transpose(0, 1) for tensor in tensors)
        return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True).transpose(0, 1)

    def results(attend: Callable[..., Tensor], tensors: list[Tensor], setting: Any) -> list[Tensor]:
        inputs = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
        with torch.enable_grad():
            output = attend(setting, *inputs)
        return [tensor.float().cpu() for tensor in (output.detach(), *torch.autograd.grad(output, inputs, tensors[3]))]

    def flash(segments: Segments, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _flash(query, key, value, segments, scale)

    whole = Segments.of(lengths, device)
    for segments, mask in ((whole, allowed), (replace(whole, window=window), allowed.triu(1 - window))):
        wanted = results(plain, [tensor.float() for tensor in drawn], mask)
        try:
            found = results(flash, [tensor.to(device) for tensor in drawn], segments)
        except RuntimeError as error:
            return "That kernel failed: " + str(error).strip().partition("\n")[0]
        if not all((one - other).norm() <= 0.03 * other.norm() for one, other in zip(found, wanted, strict=True)):
            return "That kernel's results differ from the CPU's."
    return None
