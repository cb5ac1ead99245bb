"""Losses on logits, one value a token."""

from torch import Tensor


def kl_divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """KL(teacher || student) for each row of logits. The teacher's may be minus infinity."""
    probabilities = teacher.softmax(-1)
    return probabilities.xlogy(probabilities).sum(-1) - (probabilities * student.log_softmax(-1)).sum(-1)
