"""An attention mask that lets PyTorch's attention skip most of what it masks.

A pass over a trie holds many unrelated items, so its mask is nearly empty, and the CPU kernel works through all of it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

BLOCK_QUERIES = 64


class BlockMask(Tensor):
    """Behaves as the dense mask that it holds, but attention under it runs block by block, over the keys each sees."""

    blocks: list[tuple[slice, Tensor, Tensor]]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = dict(kwargs or {})
        if func is not scaled_dot_product_attention or not isinstance(options.get("attn_mask"), cls):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **options)
        query, key, value = args
        outputs = [
            func(
                query[:, :, rows], key.index_select(2, seen), value.index_select(2, seen), **options | {"attn_mask": m}
            )
            for rows, seen, m in options["attn_mask"].blocks
        ]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).transpose(1, 2)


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
