"""Losses on logits, one value a token."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from bench.models.batch import Batch


def kl_divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """KL(teacher || student) for each row of logits. The teacher's may be minus infinity."""
    probabilities = teacher.softmax(-1)
    return probabilities.xlogy(probabilities).sum(-1) - (probabilities * student.log_softmax(-1)).sum(-1)


def next_token_loss(batch: Batch, logits: Tensor) -> Tensor:
    """The cross-entropy of each answer token, or of each token but the first in plain text."""
    rows = batch.before_answer
    return cross_entropy(logits[rows], batch.ids[rows + 1].to(logits.device), reduction="none")
