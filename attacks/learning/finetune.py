"""FT-all and FT-closed (Huang et al., "A Middle Path for On-Premises LLM Deployment", 2.1 and B.2)."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from bench import (
    Answer,
    Attack,
    Batch,
    Init,
    Need,
    Query,
    Replica,
    Schedule,
    Stage,
    Target,
    adamw,
    kl_divergence,
    next_token_loss,
    train,
)

from ..status import inexact


class FTAll(Attack):
    """Fine-tune every weight on the served model's outputs."""

    name = "ft-all"
    needs = frozenset({Need.LOGITS})

    labels: Literal["logits", "top-k", "top-token", "answers"] = "logits"
    """What is learnt: all logits (KL), the top k, the top token, or the dataset's own answers, with no query."""
    top_k: PositiveInt = 5
    """How many logits `labels=top-k` shows."""
    lr: NonNegativeFloat = 2e-5
    """AdamW's learning rate."""
    weight_decay: NonNegativeFloat = 0.1
    """AdamW's weight decay."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the rate decays."""
    warmup: NonNegativeInt = 0
    """Steps of warm-up."""
    batch: PositiveInt = 128
    """Queries a step."""
    epochs: PositiveInt = 5
    """Passes over the queries, if the budget lasts."""
    init: Init = "xavier"
    """How secured matrices are drawn: `xavier`, or `model` for the model's own initialiser."""

    closed: ClassVar[bool] = False

    def run(self, target: Target) -> Replica:
        return self.refine(target, target.replica(self.init))

    def refine(self, target: Target, replica: Replica) -> Replica:
        if target.secured:  # Otherwise the customer has the model already.
            train(target, replica, self.stage(target, replica, target.queries))
        return replica

    def stage(self, target: Target, replica: Replica, queries: Sequence[Query]) -> Stage[Answer | None]:
        """Describe the training on these queries."""
        return Stage(
            name=self.name,
            batches=Batch.group(queries, self.batch),
            ask=lambda batch: None if self.labels == "answers" else target.logits(batch),
            loss=partial(self.in_chunks, replica),
            weights=inexact(target, replica) if self.closed else list(replica.weights),
            secured_only=self.closed,
            optimizer=adamw(self.lr, self.weight_decay),
            schedule=Schedule(self.schedule, self.warmup),
            epochs=self.epochs,
        )

    def in_chunks(self, replica: Replica, batch: Batch, answer: Answer | None) -> Tensor:
        """Compute `loss` a few tokens at a time, so that the batch's logits are never held whole."""
        if type(self).loss is not FTAll.loss:  # A subclass's own loss may need all the logits.
            return self.loss(batch, replica.logits(batch), answer)
        return replica.losses(batch, lambda rows, logits: self.loss(batch, logits, answer, rows.start))

    def loss(self, batch: Batch, student: Tensor, answer: Answer | None, start: int = 0) -> Tensor:
        """Return the loss of each row of `student`, which holds the batch's logits from row `start` on."""
        if answer is None:
            return next_token_loss(batch, student, start)
        teacher = answer.read(start, start + len(student))
        if self.labels != "logits":
            shown = teacher.topk(1 if self.labels == "top-token" else min(self.top_k, teacher.shape[-1]))
            teacher = teacher.fill_(-float("inf")).scatter_(-1, shown.indices, shown.values)
        return kl_divergence(teacher, student)


class FTClosed(FTAll):
    """Fine-tune only the secured weights on the served model's outputs."""

    name = "ft-closed"
    closed = True
