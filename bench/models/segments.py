"""Attention over a packed row, one query at a time.

PyTorch's CPU attention works through everything that a mask hides, and a packed row's mask hides nearly all of it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

SHORT_TOKENS = 64
"""Queries are attended to together up to this many tokens, since each call has a cost of its own."""


class SegmentedMask(Tensor):
    """Behaves as the `[1, 1, tokens, tokens]` mask that it holds, but attention under it runs segment by segment."""

    sizes: list[int]
    options: list[dict[str, Any]]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        given = kwargs or {}
        mask = given.get("attn_mask")
        if func is not scaled_dot_product_attention or not isinstance(mask, cls):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **given)
        pieces = zip(*(tensor.split(mask.sizes, dim=2) for tensor in args), mask.options, strict=True)
        outputs = [func(query, key, value, **given | options).transpose(1, 2) for query, key, value, options in pieces]
        return torch.cat(outputs, dim=1).transpose(1, 2)


def segmented(mask: Tensor, lengths: Sequence[int]) -> Tensor:
    """`mask` keeps queries of these lengths apart in one row, and is true where a token may attend."""
    sizes: list[int] = []
    for length in lengths:
        if sizes and sizes[-1] + length <= SHORT_TOKENS:
            sizes[-1] += length
        else:
            sizes.append(length)
    result = mask.as_subclass(SegmentedMask)
    result.sizes, result.options = sizes, []
    for size, end in zip(sizes, accumulate(sizes), strict=True):
        block = mask[:, :, end - size : end, end - size : end]
        causal = torch.equal(block, torch.ones_like(block).tril())
        result.options.append({"attn_mask": None if causal else block, "is_causal": causal})
    return result
