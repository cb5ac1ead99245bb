"""Per-token losses on logits."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from bench.models import compiling
from bench.models.batch import Batch, upload
from bench.models.device_policy import policy_for


def kl_divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """Return the KL divergence from `teacher` to `student`, for each row of logits.

    The teacher's logits may be minus infinity.
    """
    plain = student.ndim == 2 and teacher.shape == student.shape and not teacher.requires_grad
    if plain and student.dtype == teacher.dtype and not compiling.is_compiling():
        return _BlockwiseKL.apply(teacher, student)
    return compiling.call(_kl_of_logits, teacher, student)


def _kl_of_logits(teacher: Tensor, student: Tensor) -> Tensor:
    theirs = teacher.log_softmax(-1)
    return _kl(theirs.exp(), theirs, student.log_softmax(-1))


def _kl(their_probabilities: Tensor, theirs: Tensor, ours: Tensor) -> Tensor:
    return (their_probabilities * (theirs.clamp_min(torch.finfo(theirs.dtype).min) - ours)).sum(-1)


class _BlockwiseKL(torch.autograd.Function):
    """Computes the KL a few rows at a time. It allocates one tensor of the logits' size, and autograd eight."""

    @staticmethod
    def forward(ctx: Any, teacher: Tensor, student: Tensor) -> Tensor:
        losses, gradient = student.new_empty(len(student)), torch.empty_like(student)
        rows = max(policy_for(student.device).softmax_values // student.shape[1], torch.get_num_threads())
        for wanted, given, loss, slope in zip(
            *(t.split(rows) for t in (teacher, student, losses, gradient)), strict=True
        ):
            theirs, ours = wanted.log_softmax(-1), given.log_softmax(-1)
            their_probabilities = theirs.exp()
            loss.copy_(_kl(their_probabilities, theirs, ours))
            torch.sub(ours.exp_(), their_probabilities, out=slope)
        ctx.save_for_backward(gradient)
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        (gradient,) = ctx.saved_tensors
        unscaled = not policy_for(upstream.device).accelerator and (upstream == 1).all()  # A GPU would have to wait.
        return None, gradient if unscaled else gradient * upstream[:, None]


def next_token_loss(batch: Batch, logits: Tensor, start: int = 0) -> Tensor:
    """Return the cross-entropy of each answer token, or in plain text of each token but the first.

    `logits` may cover only some of the batch's rows, beginning at the row `start`.
    """
    rows = batch.before_answer
    rows = rows[(start <= rows) & (rows < start + len(logits))]
    positions, labels = (upload(numbers, logits.device) for numbers in (rows - start, batch.ids[rows + 1]))
    return cross_entropy(logits.index_select(0, positions), labels, reduction="none")
