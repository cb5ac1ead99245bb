"""A trie's attention on a GPU, whose cost grows with the length of a pass and not with its square."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

TILE_QUERIES = 128
"""The fewest queries in a tile."""
KEY_ALIGNMENT = 16
"""PyTorch copies a mask whose rows aren't a multiple of this long."""


class TiledMask(Tensor):
    """A dense mask that makes `scaled_dot_product_attention` run on a batch of tiles, in one call.

    A tile is a run of queries, with only the keys that they attend to. Any other function sees the dense mask.
    """

    tile_queries: Tensor
    tile_keys: Tensor
    tile_masks: Tensor

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        given = kwargs or {}
        mask = given.get("attn_mask")
        if func is not scaled_dot_product_attention or not isinstance(mask, cls):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **given)
        query, key, value = args
        tiles = _tiles(query, mask.tile_queries), _tiles(key, mask.tile_keys), _tiles(value, mask.tile_keys)
        output = func(*tiles, **given | {"attn_mask": mask.tile_masks})
        return output.transpose(1, 2).flatten(0, 1)[None, : query.shape[2]].transpose(1, 2)


def _tiles(states: Tensor, indices: Tensor) -> Tensor:
    """Gather `[1, heads, tokens, width]` states into `[tiles, heads, tokens of a tile, width]`."""
    return states[0].transpose(0, 1).index_select(0, indices.flatten()).unflatten(0, indices.shape).transpose(1, 2)


def tiled_mask(allowed: Tensor, dtype: torch.dtype, depth: int) -> Tensor:
    """Convert a trie's boolean `[queries, keys]` matrix of allowed attention into a 4-D additive mask, on its device.

    No query may have more than `depth` ancestors. A run of queries then attends to at most that many keys besides its
    own, so the tiles' shape is known without waiting for the device.
    """
    dense = torch.full_like(allowed, torch.finfo(dtype).min, dtype=dtype).masked_fill_(allowed, 0)
    # Each tile copies its ancestors' keys, so deep tries get larger tiles.
    size = TILE_QUERIES * max(depth // (4 * TILE_QUERIES), 1)
    tiles, keys = -(-len(allowed) // size), -(-(size + depth) // KEY_ALIGNMENT) * KEY_ALIGNMENT
    if 2 * keys > allowed.shape[1]:
        return dense[None, None]
    mask = dense[None, None].as_subclass(TiledMask)
    # The last query fills up the last tile, and keys that a tile's queries don't attend to fill up its keys.
    queries = torch.arange(tiles * size, device=allowed.device).clamp_(max=len(allowed) - 1).view(tiles, size)
    seen = allowed[queries].any(1).to(torch.uint8).argsort(dim=1, descending=True, stable=True)[:, :keys].contiguous()
    mask.tile_queries, mask.tile_keys = queries, seen
    mask.tile_masks = dense[queries[:, :, None], seen[:, None, :]][:, None]
    return mask
