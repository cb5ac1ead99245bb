"""Skips the last layer's MLP at positions whose logits aren't needed. No later attention reads its output."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from bench.models.anatomy import layers_name

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@contextmanager
def last_mlp_only_at(net: PreTrainedModel, positions: Tensor, length: int) -> Iterator[None]:
    """Within the block, run the last layer's MLP only at `positions`. The input must be one row of `length` tokens."""
    mlp = getattr(net.get_submodule(layers_name(net))[-1], "mlp", None)
    if mlp is None or not len(positions):
        yield
        return

    def spread(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return output.new_zeros(1, length, output.shape[-1]).index_copy_(1, positions, output)

    with mlp.register_forward_pre_hook(lambda _, args: args[0][:, positions]), mlp.register_forward_hook(spread):
        yield
