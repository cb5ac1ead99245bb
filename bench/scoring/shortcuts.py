"""Savings at the top of a network that leave the logits that are read as they were."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from bench.models.anatomy import layers_name

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@contextmanager
def reading_only(net: PreTrainedModel, positions: Tensor, length: int) -> Iterator[None]:
    """For one pass over a row of `length` tokens, of which only `positions` are read."""
    if not len(positions):
        yield
        return

    def spread(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return output.new_zeros(1, length, output.shape[-1]).index_copy_(1, positions, output)

    with ExitStack() as hooks:
        # No later attention looks at the last MLP's output, so it matters only where the head is applied.
        if mlp := getattr(net.get_submodule(layers_name(net))[-1], "mlp", None):
            hooks.enter_context(mlp.register_forward_pre_hook(lambda _, args: args[0][:, positions]))
            hooks.enter_context(mlp.register_forward_hook(spread))
        # oneDNN multiplies by a matrix as tall as a vocabulary faster than the default BLAS does.
        if net.device.type == "cpu" and net.dtype == torch.float32 and torch.backends.mkldnn.is_available():
            head = net.get_output_embeddings()
            hooks.enter_context(head.register_forward_pre_hook(lambda _, args: args[0].contiguous().to_mkldnn()))
            hooks.enter_context(head.register_forward_hook(lambda _, __, output: output.to_dense()))
        yield
