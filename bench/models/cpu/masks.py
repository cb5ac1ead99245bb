"""Attention masks that make PyTorch's `scaled_dot_product_attention` skip most masked positions on a CPU.

The CPU kernel computes masked positions too, and the mask of a trie or a packed row masks nearly all of them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from bench.models.device_policy import policy_for

BLOCK_QUERIES = 64
SHORT_TOKENS = 64
"""Adjacent short sequences share one attention call up to this many tokens, because each call has a fixed cost."""
Piece = tuple[Tensor, Tensor, Tensor, dict[str, Any]]
"""The arguments of one attention call: a slice of the query, the keys and values that it attends to, and options."""


class PiecewiseMask(Tensor):
    """A dense mask that makes `scaled_dot_product_attention` run as several smaller calls, one for each piece."""

    def pieces(self, query: Tensor, key: Tensor, value: Tensor) -> Iterator[Piece]:
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        given = kwargs or {}
        mask = given.get("attn_mask")
        if func is not scaled_dot_product_attention or not isinstance(mask, cls):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **given)
        outputs = [func(*tensors, **given | options).transpose(1, 2) for *tensors, options in mask.pieces(*args)]
        return torch.cat(outputs, dim=1).transpose(1, 2)


class BlockMask(PiecewiseMask):
    """A mask for a trie. Attention runs on blocks of query positions, each with only the keys that it attends to."""

    blocks: list[tuple[slice, Tensor, Tensor]]

    def pieces(self, query: Tensor, key: Tensor, value: Tensor) -> Iterator[Piece]:
        for rows, seen, mask in self.blocks:
            yield query[:, :, rows], key.index_select(2, seen), value.index_select(2, seen), {"attn_mask": mask}


def additive_mask(allowed: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Convert a boolean `[queries, keys]` matrix of allowed attention into a 4-D additive mask.

    On a CPU the result is a `BlockMask`, if that is faster.
    """
    dense = torch.zeros(allowed.shape, dtype=dtype, device=device)
    dense = dense.masked_fill_(~allowed.to(device), torch.finfo(dtype).min)[None, None]
    if policy_for(device).accelerator:
        return dense
    rows = [slice(first, first + BLOCK_QUERIES) for first in range(0, len(allowed), BLOCK_QUERIES)]
    seen = [allowed[block].any(0).nonzero()[:, 0] for block in rows]
    # Behind a long shared prefix, copying the keys for each block would cost more than it saves.
    if sum(map(len, seen)) > 0.6 * len(rows) * allowed.shape[1]:
        return dense
    mask = dense.as_subclass(BlockMask)
    mask.blocks = [(block, keys, dense[:, :, block, keys]) for block, keys in zip(rows, seen, strict=True)]
    return mask


class SegmentedMask(PiecewiseMask):
    """A `[1, 1, tokens, tokens]` mask for a row of packed sequences. Attention runs on each segment separately."""

    sizes: list[int]
    options: list[dict[str, Any]]

    def pieces(self, query: Tensor, key: Tensor, value: Tensor) -> Iterator[Piece]:
        queries, keys, values = (tensor.split(self.sizes, dim=2) for tensor in (query, key, value))
        return zip(queries, keys, values, self.options, strict=True)


def segmented(mask: Tensor, lengths: Sequence[int]) -> Tensor:
    """Wrap the boolean mask of one packed row, whose sequences have these lengths, as a `SegmentedMask`."""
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


@contextmanager
def declare_packing(packed: bool) -> Iterator[None]:
    """Tell transformers, within the block, whether rows hold packed sequences.

    It would otherwise find out by reading the position ids, which synchronises with the device.
    """
    from transformers import masking_utils

    def numbers(positions: Tensor) -> Tensor | None:
        return (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(-1) if packed else None

    usual, masking_utils.find_packed_sequence_indices = masking_utils.find_packed_sequence_indices, numbers
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices = usual
