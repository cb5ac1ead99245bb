"""Training secured parts on what enters and leaves them, with probing queries and a second-order optimiser."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from bench import (
    EMBED,
    Batch,
    Exchange,
    NotApplicable,
    Part,
    Replica,
    Schedule,
    Stage,
    Target,
    kl_divergence,
    train,
)

from ...status import inexact, is_solved
from ..rate_search import search_rate
from .attention import Contrasts, attention_weights
from .errors import relative_error, sensitivity
from .neighbours import borrow_from_neighbours
from .neurons import affords_neurons, find_neurons
from .options import Options, Step
from .probes import Pool, Probes
from .soap import Soap

SMALLEST_BATCH = 32
FEWEST_STEPS = 64
TRIAL_SHARE = 0.025
LONGER_RUN = TRIAL_SHARE**0.25
"""The factor by which the best rate falls from a trial of the rate search to a whole run."""
FAR_RATE, NEAR_RATE = 0.2, 0.004
"""The rates at which the search starts for random weights, and for those that an earlier step put near the victim's.
Both are in units of a random matrix's elements."""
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


class LearnParts(Step):
    """Train the parts that no earlier step dealt with. An unknown deep part starts as a copy of its neighbour."""

    name = "learn-parts"

    from_base: bool = False
    """Whether the secured weights all start as the base's, whatever the defense releases in their place."""

    def check_applies(self, target: Target) -> None:
        if not target.parts:
            raise NotApplicable("no secured part can be queried")

    def refine(self, target: Target, replica: Replica) -> Replica:
        done = [part for part in target.parts if part in self.done or is_solved(target, replica, part)]
        known = {name for part in done for name in target.anatomy.weights(part)}
        if unknown := [name for name in inexact(target, replica) if name not in known]:
            is_far = any(replica.status[name] == "random" or name in target.released for name in unknown)
            rate = FAR_RATE if is_far and not self.from_base else NEAR_RATE
            _Learning(self.options, target, replica, unknown, done, rate / target.anatomy.hidden_size**0.5).run()
        return replica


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


class _Learning:
    """One training of the `unknown` weights, sized to what is left of the budget."""

    def __init__(
        self,
        options: Options,
        target: Target,
        replica: Replica,
        unknown: Sequence[str],
        done: Collection[Part],
        rate: float,
    ) -> None:
        self.options, self.target, self.replica, self.weights, self.done = options, target, replica, unknown, done
        meter, self.width, self.flops = target.meter, target.anatomy.hidden_size, TokenFlops.of(target)
        random = [name for name in unknown if replica.status[name] == "random"]
        self.rate = rate
        self.sizes: Mapping[str, float] = borrow_from_neighbours(target, replica, random) if self.flops.deep else {}
        """Scales the learning rate of each weight that was borrowed, and so isn't of a random matrix's size."""
        self._most_tokens = int(min(meter.tokens_left, options.epochs * sum(map(len, target.queries))))
        self.affordable = min(self.tokens, meter.flops_left / self.price(deep_passes=8))
        # The optimiser's work on a step is about that of `width` tokens, so smaller batches would mostly wait for it.
        # A deep part sees each answer less often, and gets as many steps from half the batch.
        largest = self.width / 2 if self.flops.deep else self.width
        self.size = int(max(min(largest, self.affordable / FEWEST_STEPS), SMALLEST_BATCH))
        self.plain = Probes(target, 0, 0)
        self.metric = self.find_metric()
        self.ask: Callable[[Batch], list[Exchange]] = target.observe
        self.epochs = options.epochs

    @property
    def tokens(self) -> int:
        """How many tokens may still be asked about."""
        return int(min(self._most_tokens, self.target.meter.tokens_left))

    def price(self, deep_passes: int) -> float:
        """Return the FLOPs of asking about a token and training on it. For a deep part that is so many passes of it."""
        flops = self.flops
        return deep_passes * flops.parts if flops.deep else flops.reach + 3 * flops.parts

    def run(self) -> None:
        """Choose the queries, search for a rate if that is worth its cost, and train."""
        target, lr = self.target, self.options.lr
        batches = self.prepare_deep() if self.flops.deep else self.shallow_batches()
        steps = min(self.epochs * len(batches), target.meter.flops_left / self.price(deep_passes=4) / self.size)
        tried = int(TRIAL_SHARE * steps)
        # Borrowed weights show their scale. A rate search would mostly measure the unlearning of their old outputs.
        if lr is None and tried >= 10 and not self.sizes:
            self.rate = search_rate(target, self.replica, partial(self.stage, batches[:tried]), self.rate)
            batches = batches[tried:]
        train(target, self.replica, self.stage(batches, lr or self.rate * LONGER_RUN))

    def shallow_batches(self) -> list[Batch]:
        """Return crops of text, with rare tokens among them if the budget covers the vocabulary twice."""
        covers = self.affordable > 2 * len(self.target.codec.tokenizer)
        probes = Probes(self.target, self.options.random_share, self.options.first_share) if covers else self.plain
        return [probes.batch(self.size) for _ in range(self.tokens // self.size)]

    def prepare_deep(self) -> list[Batch]:
        """Collect a deep part's real inputs, learn its attention and neurons if it is borrowed, and return batches."""
        target, options, flops, size = self.target, self.options, self.flops, self.size
        meter, apart = target.meter, attention_weights(target) if self.sizes else []
        token_steps = min(2 * self.tokens, meter.flops_left / (6 * flops.parts))
        neurons = bool(self.sizes) and affords_neurons(target, token_steps)
        share, rate = BEFORE_NEURONS if neurons else 1, options.lr or self.rate * LONGER_RUN
        real = share * min(self.tokens / 2, meter.flops_left / (4 if apart else 2) / flops.reach)
        plain = [self.plain.batch(size) for _ in range(max(int(real / size), 1))]
        pool = Pool(target, plain, options.blend, options.noise)
        self.ask, self.epochs = pool.ask, 1
        if apart and (contrasts := Contrasts(target, pool)).apply(size):
            self.learn_attention(contrasts, apart, rate, share * ATTENTION_SHARE)
        batches = pool.batches(size, self.tokens)
        if neurons:
            find_neurons(target, self.replica, pool, self.tokens, self.stage, rate)
            batches, self.rate = pool.batches(size, self.tokens), self.rate / 2
        return batches

    def learn_attention(self, contrasts: Contrasts, weights: list[str], rate: float, share: float) -> None:
        """Train a layer's attention apart from its MLP, with this share of the remaining budget."""
        replica, self.epochs = self.replica, min(self.options.epochs, 2)
        replica.load({name: SOFTENING * weight for name, weight in replica.copy_of(weights).items() if weight.ndim > 1})
        stage = Stage(
            name="attention",
            batches=[contrasts.batch(self.size) for _ in range(int(share * self.tokens / self.size))],
            ask=contrasts.ask,
            loss=partial(contrasts.error, replica),
            weights=weights,
            optimizer=partial(self.optimizer, rate),
            schedule=Schedule("trapezoid", warmup=40),
            epochs=self.epochs,
            share=share,
            clip=1.0,
            splittable=False,
        )
        train(self.target, replica, stage)
        # The contrasts are blind to what attention adds to every token alike, and biases make that large.
        if not any(name.endswith(".bias") for name in weights):
            self.weights = [name for name in self.weights if name not in weights]

    def stage(self, batches: Sequence[Batch], rate: float) -> Stage[list[Exchange]]:
        """Describe the training of the parts on these batches."""
        return Stage(
            name=self.options.name,
            batches=batches,
            ask=self.ask,
            loss=self.loss,
            weights=self.weights,
            secured_only=True,
            optimizer=partial(self.optimizer, rate),
            schedule=Schedule("trapezoid", warmup=40),
            epochs=self.epochs,
            clip=1.0,
            # A deep part's inputs are drawn for the whole batch, and a relative error depends on the batch's median.
            splittable=not self.flops.deep and self.target.parts[0].last == self.target.anatomy.num_layers,
        )

    def optimizer(self, rate: float, weights: dict[str, nn.Parameter]) -> Soap:
        groups = [{"params": [weight], "lr": rate * self.sizes.get(name, 1)} for name, weight in weights.items()]
        return Soap(groups, rate, longest_side=self.width)

    def loss(self, batch: Batch, exchanges: list[Exchange]) -> Tensor:
        return torch.stack([self.error(batch, seen) for seen in exchanges if seen.part not in self.done]).sum(0)

    def error(self, batch: Batch, seen: Exchange) -> Tensor:
        """Return each token's KL where the part puts out logits, and otherwise its relative error."""

        def on(rows: slice, output: Tensor) -> Tensor:
            wanted = seen.left.read(rows.start, rows.stop)
            if seen.part.last == self.target.anatomy.num_layers:
                return kl_divergence(wanted, output)
            return relative_error(output, wanted, self.metric if seen.part == self.target.parts[-1] else None)

        return self.replica.losses(batch, on, seen.part, seen.entered.read() if seen.entered else None)

    def find_metric(self) -> Tensor | None:
        """Return the matrix that weighs the last part's errors, or None if it doesn't apply or costs too much."""
        target, last, meter = self.target, self.target.parts[-1], self.target.meter
        spare = SENSITIVITY_SHARE * min(meter.tokens_left, meter.flops_left / (self.flops.reach + 2 * self.flops.rest))
        needed = GRADIENTS_A_DIMENSION * self.width
        if not self.options.weighted or last.module or last.last == target.anatomy.num_layers or spare < needed:
            return None
        batches = [self.plain.batch(self.size) for _ in range(max(needed // self.size, 1))]
        return sensitivity(target, self.replica, batches)
