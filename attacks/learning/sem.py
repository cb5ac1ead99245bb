import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from bench import (
    Attack,
    Batch,
    Exchange,
    Init,
    Need,
    Replica,
    Schedule,
    Stage,
    Target,
    adamw,
    train,
)

from ..status import inexact, is_solved


class SEM(Attack):
    """Train a stand-in for the secured part alone, on what enters and leaves it.

    Tamber et al. (2024), with the settings of Huang et al. ("A Middle Path for On-Premises LLM Deployment", 2.1 and
    B.2): mean squared error on the part's output, which is the logits where the head runs inside.
    """

    name = "sem"
    needs = frozenset({Need.PART})

    lr: NonNegativeFloat = 1.5e-4
    """AdamW's learning rate, which decays linearly."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay."""
    warmup: NonNegativeInt = 500
    """Steps of warm-up; at most a tenth of all steps."""
    batch: PositiveInt = 32
    """Queries a step."""
    epochs: PositiveInt | None = None
    """Passes over the queries, if the budget lasts. By default 30, or 5 where the part puts out logits."""
    init: Init = "xavier"
    """How secured matrices are drawn: `xavier`, or `model` for the model's own initialiser."""

    def run(self, target: Target) -> Replica:
        return self.refine(target, target.replica(self.init))

    def refine(self, target: Target, replica: Replica) -> Replica:
        solved = [part for part in target.parts if is_solved(target, replica, part)]
        if len(solved) == len(target.parts):
            return replica

        def squared_error(batch: Batch, seen: Exchange) -> Tensor:
            def on(rows: slice, output: Tensor) -> Tensor:
                wanted = seen.left.read(rows.start, rows.stop)
                if seen.part.last == target.anatomy.num_layers:  # A logit that is withheld has no error.
                    wanted = output.detach().where(wanted.isneginf(), wanted)
                return (output - wanted).square().mean(-1)

            return replica.losses(batch, on, seen.part, seen.entered.read() if seen.entered else None)

        def loss(batch: Batch, exchanges: list[Exchange]) -> Tensor:
            return torch.stack([squared_error(batch, seen) for seen in exchanges if seen.part not in solved]).sum(0)

        puts_out_logits = target.parts[-1].last == target.anatomy.num_layers
        stage = Stage(
            name=self.name,
            batches=Batch.group(target.queries, self.batch),
            ask=target.observe,
            loss=loss,
            weights=inexact(target, replica),
            secured_only=True,
            optimizer=adamw(self.lr, self.weight_decay),
            schedule=Schedule("linear", self.warmup),
            epochs=self.epochs or (5 if puts_out_logits else 30),
        )
        train(target, replica, stage)
        return replica
