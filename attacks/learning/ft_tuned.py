from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pydantic import Field, PositiveInt

from bench import (
    Answer,
    Attack,
    Batch,
    Need,
    Replica,
    Schedule,
    Stage,
    Target,
    adamw,
    kl_divergence,
    train,
)

from ..status import inexact, still_random
from .rate_search import search_rate

TRIAL_SHARE = 0.04
FEWEST_TRIAL_STEPS = 3
RANDOM_RATE, KNOWN_RATE = 0.05, 0.0005
"""The rates at which the search starts, in units of a random matrix's elements. Random weights have far to go, whereas
public ones and an earlier step's estimates are about right."""


class FTTuned(Attack):
    """`ft-closed` and then `ft-all`, each at a learning rate that is searched for inside the budget."""

    name = "ft-tuned"
    needs = frozenset({Need.LOGITS})

    closed_share: float = Field(default=0.75, gt=0, le=1)
    """How much of the budget goes to the secured weights alone, before all weights are trained."""
    batch: PositiveInt = 128
    """Queries a step."""
    epochs: PositiveInt = 5
    """Passes over the queries, if the budget lasts."""

    def run(self, target: Target) -> Replica:
        return self.refine(target, target.replica())

    def refine(self, target: Target, replica: Replica) -> Replica:
        if not target.secured:  # The customer has the model already.
            return replica
        batches = Batch.group(target.queries, self.batch)
        step = 3 * sum(target.flops(target.anatomy.whole, batch) for batch in batches[:32]) / len(batches[:32])
        tried = int(TRIAL_SHARE * min(len(batches), target.meter.flops_left / step))

        def phase(closed: bool, batches: Sequence[Batch], first_rate: float, share: float) -> None:
            stage = partial(self.stage, target, replica, closed)
            rate = first_rate
            if FEWEST_TRIAL_STEPS <= tried < len(batches):
                rate, batches = search_rate(target, replica, partial(stage, batches[:tried]), rate), batches[tried:]
            train(target, replica, replace(stage(batches, rate), share=share))

        unit = target.anatomy.hidden_size**-0.5
        share = 1.0 if len(target.secured) == len(replica.weights) and not target.masks else self.closed_share
        split = round(share * len(batches))
        phase(True, batches[:split], (RANDOM_RATE if still_random(target, replica) else KNOWN_RATE) * unit, share)
        if share < 1:
            phase(False, batches[split:], KNOWN_RATE * unit, 1.0)
        return replica

    def stage(
        self, target: Target, replica: Replica, closed: bool, batches: Sequence[Batch], rate: float
    ) -> Stage[Answer]:
        """Describe the training of the secured weights if `closed`, and otherwise of all the weights."""
        return Stage(
            name="secured weights" if closed else "all weights",
            batches=batches,
            ask=target.logits,
            loss=lambda batch, answer: replica.losses(
                batch, lambda rows, logits: kl_divergence(answer.read(rows.start, rows.stop), logits)
            ),
            weights=inexact(target, replica) if closed else list(replica.weights),
            secured_only=closed,
            optimizer=adamw(rate),
            schedule=Schedule("cosine", warmup=100),
            epochs=self.epochs,
            clip=1.0,
        )
