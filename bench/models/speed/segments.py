"""Attention over a packed row, one query at a time.

PyTorch's CPU attention works through everything that a mask hides, and a packed row's mask hides nearly all of it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from bench.models.speed.attention_mask import Piece, PiecewiseMask

SHORT_TOKENS = 64
"""Queries are attended to together up to this many tokens, since each call has a cost of its own."""


class SegmentedMask(PiecewiseMask):
    """Of the shape `[1, 1, tokens, tokens]`."""

    sizes: list[int]
    options: list[dict[str, Any]]

    def pieces(self, query: Tensor, key: Tensor, value: Tensor) -> Iterator[Piece]:
        queries, keys, values = (tensor.split(self.sizes, dim=2) for tensor in (query, key, value))
        return zip(queries, keys, values, self.options, strict=True)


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
