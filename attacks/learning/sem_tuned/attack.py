import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from bench import (
    EMBED,
    Attack,
    Batch,
    Exchange,
    Need,
    NotApplicable,
    Part,
    Replica,
    Schedule,
    Stage,
    Target,
    kl_divergence,
    train,
)

from ...algebraic.linear_solve import solve_linear_parts
from ...algebraic.table.attack import skip_layers_above, tabulate
from ...algebraic.table.bottom import Bottom
from ...algebraic.table.lookup import is_fully_secured
from ...algebraic.table.start import COMPARISONS
from ...held_out import HeldOut
from ..rate_search import search_rate
from .attention import Contrasts, attention_weights
from .errors import relative_error, sensitivity
from .neighbours import borrow_from_neighbours
from .neurons import affords_neurons, find_neurons
from .over_table import correct_start, train_over_table
from .probes import Pool, Probes
from .readout import Readout
from .soap import Soap

T = TypeVar("T")

SMALLEST_BATCH = 32
FEWEST_STEPS = 64
TRIAL_SHARE = 0.025
CLEARLY_WORSE = 1.25
"""A training is undone if it raises the held-out KL by this factor. A smaller rise may be noise."""
TABLE_SHARE = 0.4
SENSITIVITY_SHARE = 0.05
GRADIENTS_A_DIMENSION = 4
"""The fewest gradients for each hidden dimension with which the later layers' sensitivity is estimated."""
ATTENTION_SHARE = 0.3
BEFORE_NEURONS = 0.6
"""If the budget allows `find_neurons`, this scales down the budgets of the two steps before it: collecting the secured
part's real inputs, and training its attention."""
SOFTENING = 0.55
"""Scales down attention weights that were copied from a nearby layer. At full size their softmax is peaked on the wrong
tokens, which leaves little gradient."""


@dataclass(frozen=True)
class TokenFlops:
    """The FLOPs of one token's forward pass through different stretches of the model."""

    reach: float
    """From the embeddings through the last secured part."""
    parts: float
    """Through the secured parts alone."""
    rest: float
    """Through all that follows the last secured part."""
    deep: bool
    """Whether reaching the secured parts costs far more than running them."""

    @classmethod
    def of(cls, target: Target) -> "TokenFlops":
        batch = Batch(target.queries[:8])
        reach = target.flops(Part(EMBED, target.parts[-1].last), batch)
        parts = sum(target.flops(part, batch) for part in target.parts)
        rest = target.flops(target.anatomy.whole, batch) - reach
        deep = reach > 4 * parts and target.parts[0].first != EMBED
        return cls(max(reach / batch.tokens, 1), max(parts / batch.tokens, 1), rest / batch.tokens, deep)


def _if_applicable(make: Callable[..., T], *arguments: Any) -> T | None:
    try:
        return make(*arguments)
    except NotApplicable:
        return None


def _unknown(target: Target, done: Collection[Part]) -> list[str]:
    known = {name for part in done for name in target.anatomy.weights(part)}
    return [name for name in target.secured if name not in known]


class SEMTuned(Attack):
    """Solve for what can be solved, start the other secured parts from the best closed form, and then train them.

    A linear part is solved exactly. Bottom layers are trained over a `table`, and layers that run into a public head
    over a linear read-out. Other parts are learnt as `sem` learns them, but with probing queries, relative errors and a
    second-order optimiser. All of it is sized to the budget.
    """

    name = "sem-tuned"
    version = 8
    needs = frozenset({Need.PART})

    lr: PositiveFloat | None = None
    """The learning rate. By default it follows from the model's width, or is searched for."""
    random_share: float = Field(default=0.25, ge=0, le=1)
    """For a shallow part with no table: the share of tokens drawn from the whole vocabulary, if it can be covered."""
    first_share: float = Field(default=0.25, ge=0, le=0.9)
    """For such a part: the share of tokens spent on one-token queries."""
    blend: float = Field(default=0.8, ge=0, le=1)
    """For a part deep in the model: how far a real input may be turned towards another to make a new one."""
    noise: NonNegativeFloat = 2.5
    """For a deep part: the most noise that is added to an input, in units of a typical coordinate's deviation."""
    weighted: bool = True
    """Weigh errors by what the later layers are sensitive to, where the budget can measure that."""
    epochs: PositiveInt = 4
    """The most passes over the answers."""

    first_rate: ClassVar[float] = 0.2
    """The learning rate at which the search starts, in units of a random matrix's elements."""

    def run(self, target: Target) -> Replica:
        replica = target.replica()
        done = solve_linear_parts(target, replica)

        def share() -> float:
            return 1 if len(done) == len(target.parts) - 1 else 0.5

        if (bottom := _if_applicable(Bottom, target)) and bottom.part not in done:
            skipped = skip_layers_above(target, replica)
            if self.from_table(target, replica, bottom, share()):
                done.append(bottom.part)
            replica.load(skipped)
        if readout := _if_applicable(Readout, target, replica):
            readout.learn(self.lr, self.epochs, share())
            done.append(readout.part)
        sizes = borrow_from_neighbours(target, replica, _unknown(target, done)) if TokenFlops.of(target).deep else {}
        return self.learn(target, replica, sizes, done)

    def from_table(self, target: Target, replica: Replica, bottom: Bottom, share: float) -> bool:
        """Replace the bottom part with a table and train over it.

        If the layers' known weights already do better than a table, restore the replica and return False.
        """
        held_out, names = HeldOut(target, COMPARISONS + 3), target.anatomy.weights(Part(EMBED, bottom.part.last))
        fresh = {} if is_fully_secured(target, bottom.part) else replica.copy_of(names)
        at_first = held_out.kl(replica) if fresh else math.inf
        table = tabulate(target, replica, bottom, held_out, TABLE_SHARE * share, twice=bottom.part.last > EMBED)
        if (before := held_out.kl(replica)) > at_first:
            replica.load(fresh)
            replica.start = None
            return False
        if bottom.part.last > EMBED:
            untrained, spare = replica.copy_of(names), 1 - 2 * held_out.cost / max(target.meter.flops_left, 1)
            train_over_table(target, replica, bottom, table, self.lr, self.epochs, share * min(spare, 0.99))
            correct_start(replica, table)
            if held_out.kl(replica) > CLEARLY_WORSE * before:
                replica.load(untrained)
        return True

    def learn(
        self, target: Target, replica: Replica, sizes: Mapping[str, float] = {}, done: Collection[Part] = ()
    ) -> Replica:
        """Train the secured parts that are not in `done` on what enters and leaves them.

        `sizes` scales the learning rate of each weight that doesn't start at a random matrix's size.
        """
        if not (unknown := _unknown(target, done)):
            return replica
        meter, width, flops = target.meter, target.anatomy.hidden_size, TokenFlops.of(target)
        tokens = int(min(meter.tokens_left, self.epochs * sum(map(len, target.queries))))
        deep = flops.deep
        # The optimiser's work on a step is about that of `width` tokens, so smaller batches would mostly wait for it.
        # A deep part sees each answer less often, and gets as many steps from half the batch.
        affordable = min(tokens, meter.flops_left / (8 * flops.parts if deep else flops.reach + 3 * flops.parts))
        size = int(max(min(width / 2 if deep else width, affordable / FEWEST_STEPS), SMALLEST_BATCH))
        plain = Probes(target, 0, 0)
        metric = self.metric(target, replica, flops, partial(plain.batch, size), size)
        tokens = int(min(tokens, meter.tokens_left))

        def optimizer(rate: float) -> Callable[[dict[str, Any]], Soap]:
            return lambda weights: Soap(
                [{"params": [weight], "lr": rate * sizes.get(name, 1)} for name, weight in weights.items()],
                rate,
                longest_side=width,
            )

        ask: Callable[[Batch], list[Exchange]]
        rate, apart = self.first_rate / width**0.5, attention_weights(target) if sizes else []
        neurons = bool(sizes) and affords_neurons(target, min(2 * tokens, meter.flops_left / (6 * flops.parts)))
        share_factor = BEFORE_NEURONS if neurons else 1
        if deep:
            real = share_factor * min(tokens / 2, meter.flops_left / (4 if apart else 2) / flops.reach)
            pool = Pool(target, [plain.batch(size) for _ in range(max(int(real / size), 1))], self.blend, self.noise)
            if apart and (contrasts := Contrasts(target, pool)).apply(size):
                replica.load({name: SOFTENING * w for name, w in replica.copy_of(apart).items() if w.ndim > 1})
                count = int(share_factor * ATTENTION_SHARE * min(tokens, meter.tokens_left) / size)
                first = Stage(
                    name="attention",
                    batches=[contrasts.batch(size) for _ in range(count)],
                    ask=contrasts.ask,
                    loss=partial(contrasts.error, replica),
                    weights=apart,
                    optimizer=optimizer(self.lr or rate * TRIAL_SHARE**0.25),
                    schedule=Schedule("trapezoid", warmup=40),
                    epochs=min(self.epochs, 2),
                    share=share_factor * ATTENTION_SHARE,
                    clip=1.0,
                )
                train(target, replica, first)
            else:
                apart = []
            batches, ask = pool.batches(size, int(min(tokens, meter.tokens_left))), pool.ask
            epochs = min(self.epochs, 2) if apart else 1
        else:
            covers = affordable > 2 * len(target.codec.tokenizer)
            probes = Probes(target, self.random_share, self.first_share) if covers else plain
            batches, ask, epochs = [probes.batch(size) for _ in range(tokens // size)], target.observe, self.epochs

        # The contrasts are blind to what attention adds to every token alike, and biases make that large.
        settled = [] if any(name.endswith(".bias") for name in apart) else apart

        def error(batch: Batch, seen: Exchange) -> Tensor:
            def on(rows: slice, output: Tensor) -> Tensor:
                wanted = seen.left.read(rows.start, rows.stop)
                if seen.part.last == target.anatomy.num_layers:
                    return kl_divergence(wanted, output)
                return relative_error(output, wanted, metric if seen.part == target.parts[-1] else None)

            return replica.losses(batch, on, seen.part, seen.entered.read() if seen.entered else None)

        def stage(batches: Sequence[Batch], rate: float) -> Stage[list[Exchange]]:
            return Stage(
                name=self.name,
                batches=batches,
                ask=ask,
                loss=lambda batch, seen: torch.stack([error(batch, s) for s in seen if s.part not in done]).sum(0),
                weights=[name for name in unknown if name not in settled],
                secured_only=True,
                optimizer=optimizer(rate),
                schedule=Schedule("trapezoid", warmup=40),
                epochs=epochs,
                clip=1.0,
            )

        if neurons:
            usual = self.lr or rate * TRIAL_SHARE**0.25
            find_neurons(target, replica, pool, int(min(tokens, meter.tokens_left)), stage, usual)
            batches, rate = pool.batches(size, int(min(tokens, meter.tokens_left))), rate / 2
        steps = min(
            epochs * len(batches),
            meter.flops_left / (4 * flops.parts if deep else flops.reach + 3 * flops.parts) / size,
        )
        tried = int(TRIAL_SHARE * steps)
        # Borrowed weights show their scale. A rate search would mostly measure the unlearning of their old outputs.
        if self.lr is None and tried >= 10 and not sizes:
            rate = search_rate(target, replica, partial(stage, batches[:tried]), rate)
            batches = batches[tried:]
        # The best rate falls slowly as a run gets longer than the rate search's trials.
        train(target, replica, stage(batches, self.lr or rate * TRIAL_SHARE**0.25))
        return replica

    def metric(
        self, target: Target, replica: Replica, flops: TokenFlops, draw: Callable[[], Batch], size: int
    ) -> Tensor | None:
        """Return the matrix that weighs the last part's errors, or None if it doesn't apply or costs too much."""
        last, meter, width = target.parts[-1], target.meter, target.anatomy.hidden_size
        spare = SENSITIVITY_SHARE * min(meter.tokens_left, meter.flops_left / (flops.reach + 2 * flops.rest))
        needed = GRADIENTS_A_DIMENSION * width
        if not self.weighted or last.module or last.last == target.anatomy.num_layers or spare < needed:
            return None
        return sensitivity(target, replica, [draw() for _ in range(max(needed // size, 1))])
