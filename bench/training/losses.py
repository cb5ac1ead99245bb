"""Losses on logits, one value a token."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from bench.models.batch import Batch, upload

CACHED_VALUES = 2**18
"""On a CPU, so many logits stay in the processor's cache through all of the KL's steps."""


def kl_divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """KL(teacher || student) for each row of logits. The teacher's may be minus infinity."""
    plain = student.ndim == 2 and teacher.shape == student.shape and not teacher.requires_grad
    if plain and student.device.type == "cpu" and student.dtype == teacher.dtype:
        return _BlockwiseKL.apply(teacher, student)
    return _kl(teacher.log_softmax(-1), student.log_softmax(-1))


def _kl(theirs: Tensor, ours: Tensor) -> Tensor:
    return (theirs.exp() * (theirs.clamp_min(torch.finfo(theirs.dtype).min) - ours)).sum(-1)


class _BlockwiseKL(torch.autograd.Function):
    """Autograd would make eight tensors the size of the logits. This makes one: the gradient."""

    @staticmethod
    def forward(ctx: Any, teacher: Tensor, student: Tensor) -> Tensor:
        losses, gradient = student.new_empty(len(student)), torch.empty_like(student)
        rows = max(CACHED_VALUES // student.shape[1], torch.get_num_threads())
        for wanted, given, loss, slope in zip(
            *(t.split(rows) for t in (teacher, student, losses, gradient)), strict=True
        ):
            theirs, ours = wanted.log_softmax(-1), given.log_softmax(-1)
            loss.copy_(_kl(theirs, ours))
            torch.sub(ours.exp_(), theirs.exp_(), out=slope)
        ctx.save_for_backward(gradient)
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        (gradient,) = ctx.saved_tensors
        return None, gradient if (upstream == 1).all() else gradient * upstream[:, None]


def next_token_loss(batch: Batch, logits: Tensor, start: int = 0) -> Tensor:
    """The cross-entropy of each answer token, or of each token but the first in plain text.

    `logits` may be those of some rows only, from the row `start` on.
    """
    rows = batch.before_answer
    rows = rows[(start <= rows) & (rows < start + len(logits))]
    own, labels = (upload(numbers, logits.device) for numbers in (rows - start, batch.ids[rows + 1]))
    return cross_entropy(logits.index_select(0, own), labels, reduction="none")
