"""Masks that choose how PyTorch's attention runs under them, in any model that calls it."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

Piece = tuple[Tensor, Tensor, Tensor, dict[str, Any]]
"""Some rows of the queries, the keys and values that they see, and attention's options for them."""


class PiecewiseMask(Tensor):
    """Behaves as the dense mask that it holds, but attention under it runs piece by piece."""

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
