"""Computes a loss and its gradients a chunk of tokens at a time, so that a batch's logits are never all in memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

RowLoss = Callable[[slice, Tensor], Tensor]
"""A function that takes a slice of a batch's tokens and their logits, and returns their losses."""


def chunked_loss(
    hidden: Tensor, head: Callable[[Tensor], Tensor], weights: Sequence[Tensor], loss: RowLoss, most: int
) -> Tensor:
    """Return `loss` of `head(hidden)`, computed in chunks of at most `most` tokens.

    Each chunk's gradients are computed at once, so no logits are kept or recomputed. The result supports backward only
    through its sum, optionally scaled. `weights` are the trainable weights of `head`.
    """
    size = -(-len(hidden) // -(-len(hidden) // most))
    chunks = [slice(start, min(start + size, len(hidden))) for start in range(0, len(hidden), size)]
    if not (torch.is_grad_enabled() and (hidden.requires_grad or weights)):
        return torch.cat([loss(rows, head(hidden[rows])) for rows in chunks])
    found, hidden_grads = [], []
    weight_grads: list[Tensor] = []
    for rows in chunks:
        states = hidden[rows].detach().requires_grad_()
        losses = loss(rows, head(states))
        first, *others = torch.autograd.grad(losses.sum(), [states, *weights], materialize_grads=True)
        weight_grads = [total.add_(new) for total, new in zip(weight_grads, others, strict=False)] or others
        hidden_grads.append(first)
        found.append(losses.detach())
    return _PrecomputedGradients.apply(torch.cat(found), [torch.cat(hidden_grads), *weight_grads], hidden, *weights)


class _PrecomputedGradients(torch.autograd.Function):
    """Attaches precomputed gradients of the losses' sum to the losses, for the backward pass to return."""

    @staticmethod
    def forward(ctx: Any, losses: Tensor, gradients: list[Tensor], *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # A sum's gradient has stride 0, which skips the comparison. Comparing would synchronise with the device.
        if any(upstream.stride()) and (upstream != upstream[:1]).any():
            raise ValueError("These losses can only be summed or scaled alike. Weigh tokens inside the loss function.")
        gradients = ctx.gradients
        del ctx.gradients
        return None, None, *(gradient.mul_(upstream[:1].sum()) for gradient in gradients)
