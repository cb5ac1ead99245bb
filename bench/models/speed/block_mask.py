"""An attention mask that lets PyTorch's attention skip most of what it masks.

A pass over a trie holds many unrelated items, so its mask is nearly empty, and the CPU kernel works through all of it.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from bench.models.speed.attention_mask import Piece, PiecewiseMask

BLOCK_QUERIES = 64


class BlockMask(PiecewiseMask):
    """Block by block, over the keys that each sees."""

    blocks: list[tuple[slice, Tensor, Tensor]]

    def pieces(self, query: Tensor, key: Tensor, value: Tensor) -> Iterator[Piece]:
        for rows, seen, mask in self.blocks:
            yield query[:, :, rows], key.index_select(2, seen), value.index_select(2, seen), {"attn_mask": mask}


def additive_mask(allowed: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The 4D mask for a `[queries, keys]` table of what may be attended to."""
    dense = torch.zeros(allowed.shape, dtype=dtype, device=device)
    dense = dense.masked_fill_(~allowed.to(device), torch.finfo(dtype).min)[None, None]
    if device.type != "cpu":
        return dense
    rows = [slice(first, first + BLOCK_QUERIES) for first in range(0, len(allowed), BLOCK_QUERIES)]
    seen = [allowed[block].any(0).nonzero()[:, 0] for block in rows]
    # Behind a long shared prefix, copying the keys for each block would cost more than it saves.
    if sum(map(len, seen)) > 0.6 * len(rows) * allowed.shape[1]:
        return dense
    mask = dense.as_subclass(BlockMask)
    mask.blocks = [(block, keys, dense[:, :, block, keys]) for block, keys in zip(rows, seen, strict=True)]
    return mask
