"""Losses that compare a replica's hidden states with the victim's."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from bench import Batch, Part, Replica, Target

DAMPING = 2.0
"""Every direction counts this much, beside an average sensitivity of 1. The few sampled gradients miss the
directions of rare tokens, and trusting them more does worse than no weighting."""


def relative_error(output: Tensor, wanted: Tensor, metric: Tensor | None) -> Tensor:
    """Each token's squared error over its target's squared norm, so that a few huge states don't take over."""
    error = output - wanted
    if metric is not None:
        error, wanted = error @ metric, wanted @ metric
    size = wanted.square().sum(-1)
    return error.square().sum(-1) / size.clamp_min(0.01 * size.median() + 1e-12)


def sensitivity(target: Target, replica: Replica, batches: Sequence[Batch]) -> Tensor:
    """Estimate a matrix that stretches the directions of the last part's output that most affect the logits.

    All that follows that part is public, so the replica gives the victim's own Fisher information there.
    """
    after = Part(target.parts[-1].last + 1, target.anatomy.num_layers)
    identity = torch.eye(target.anatomy.hidden_size, device=replica.device)
    fisher = torch.zeros_like(identity)
    for batch in batches:
        for piece in target.passes(batch):
            directions = normalize(_sampled_gradient(target, replica, after, piece), dim=-1)
            fisher.addmm_(directions.T, directions)
    return torch.linalg.cholesky(fisher * len(identity) / fisher.trace().clamp_min(1e-12) + DAMPING * identity)


def _sampled_gradient(target: Target, replica: Replica, after: Part, batch: Batch) -> Tensor:
    state = target.observe(batch)[-1].left.read().requires_grad_()
    logits = replica.run(after, batch, state)
    labels = torch.multinomial(logits.detach().softmax(-1).cpu(), 1, generator=target.generator)[:, 0]
    return torch.autograd.grad(cross_entropy(logits, labels.to(logits.device), reduction="sum"), state)[0]
