"""A loss on the logits, with its gradient, a few rows at a time. No row's logits are made twice."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

RowLoss = Callable[[slice, Tensor], Tensor]
"""The losses that go with some rows of a batch, given their logits."""


def chunked_loss(
    hidden: Tensor, head: Callable[[Tensor], Tensor], weights: Sequence[Tensor], loss: RowLoss, most: int
) -> Tensor:
    """`weights` are those of `head` that are being trained. Each chunk has at most `most` rows."""
    size = -(-len(hidden) // -(-len(hidden) // most))
    chunks = [slice(start, min(start + size, len(hidden))) for start in range(0, len(hidden), size)]
    if not (torch.is_grad_enabled() and (hidden.requires_grad or weights)):
        return torch.cat([loss(rows, head(hidden[rows])) for rows in chunks])
    found, of_hidden = [], []
    of_weights: list[Tensor] = []
    for rows in chunks:
        states = hidden[rows].detach().requires_grad_()
        losses = loss(rows, head(states))
        first, *others = torch.autograd.grad(losses.sum(), [states, *weights], materialize_grads=True)
        of_weights = [total.add_(new) for total, new in zip(of_weights, others, strict=False)] or others
        of_hidden.append(first)
        found.append(losses.detach())
    return _Known.apply(torch.cat(found), [torch.cat(of_hidden), *of_weights], hidden, *weights)


class _Known(torch.autograd.Function):
    """Losses for whose sum the gradients are known already."""

    @staticmethod
    def forward(ctx: Any, losses: Tensor, gradients: list[Tensor], *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # A sum's gradient is one value, expanded. Comparing any other's entries makes the host wait for the device.
        if any(upstream.stride()) and (upstream != upstream[:1]).any():
            raise ValueError("These losses can only be summed or scaled alike. Weigh tokens inside the loss function.")
        gradients = ctx.gradients
        del ctx.gradients
        return None, None, *(gradient.mul_(upstream[:1].sum()) for gradient in gradients)
