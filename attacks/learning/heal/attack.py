import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt

from bench import Attack, Need, NotApplicable, Replica, Schedule, Stage, Target, train

from ...closed_form import closed_form
from ..sem_tuned.readout import Readout
from .boundary import Boundary
from .plan import Plan, divide, plan_stage
from .rates import Rates
from .starts import start_unknown_weights
from .text import Text, count_tokens, held_out

WEB = "web"
READOUT_SHARE, READOUT_TOKENS = 0.5, 200
"""The read-out of top layers gets at most this share of the budget, and this many tokens for each hidden dimension."""
HELD_OUT_SHARE, FEWEST_HELD_OUT, MOST_HELD_OUT = 0.01, 64, 8192
ATTEMPTS, CAUTION = 3, 0.25
"""A stage whose loss overflows starts again with what is left of the budget, at this fraction of its rates."""
SPARE_BATCHES = 1.5
"""The last stage has more batches than the plan pays for, so that it ends with the budget even if tokens cost less."""
SCHEDULE = Schedule("trapezoid", warmup=20)


class Heal(Attack):
    """Start from the best closed form, and train whatever is not exact on all that the boundary shows.

    It learns the secured parts' hidden states where they are in sight, and then the served logits. Its batch, optimiser
    and schedule are sized to the budget, and a stage that leaves the copy worse on held-out queries is undone.
    """

    name = "heal"
    needs = frozenset({Need.LOGITS})
    scales = True

    rate: PositiveFloat = 1.0
    """Multiplies the learning rates, which follow from each weight's size and from the copy's KL."""
    epochs: PositiveInt = 4
    """The most passes over the answers, where the query tokens run out long before the FLOPs."""
    web: bool = True
    """Whether to add the mix `web` to the run's queries."""

    def mixes(self) -> Mapping[str, float]:
        return {WEB: 1.0} if self.web else {}

    def run(self, target: Target) -> Replica:
        return self.refine(target, closed_form(target))

    def refine(self, target: Target, replica: Replica) -> Replica:
        if target.base is None:
            _read_out(target, replica)
        near = start_unknown_weights(target, replica)
        anatomy = replica.anatomy
        trained = [name for name, first in anatomy.canonical.items() if name == first]
        trained = [name for name in trained if replica.status[name] != "exact"]
        if anatomy.head_matrix not in target.secured:  # A read-out leaves it a linear map of the victim's.
            trained = [name for name in trained if name != anatomy.head_matrix]
        if trained:
            _Healing(self, target, replica, trained, near).run()
        return replica


def _read_out(target: Target, replica: Replica) -> None:
    """Fit a linear map in place of secured layers that end in a public head, which is cheap and a good start."""
    with suppress(NotApplicable):
        if target.parts:
            readout, meter = Readout(target, replica), target.meter
            price = 4 * sum(target.anatomy.matrix_flops.values())
            affordable = min(meter.tokens_left, meter.flops_left / price, 2**40)
            readout.learn(None, 1, min(READOUT_SHARE, READOUT_TOKENS * target.anatomy.hidden_size / max(affordable, 1)))


class _Healing:
    """One run of `heal`'s training."""

    def __init__(self, attack: Heal, target: Target, replica: Replica, trained: list[str], near: list[str]) -> None:
        self._attack, self._target, self._replica, self._trained = attack, target, replica, trained
        self._boundary, self._rates = Boundary(target, replica, trained), Rates(target, replica, trained, near)
        self._web = target.mix(WEB) if attack.web else []
        meter, self._price = target.meter, self._boundary.price_of_whole()
        uncapped = meter.tokens_left == meter.flops_left == math.inf
        self._most_tokens = count_tokens([*target.queries, *self._web]) if uncapped else math.inf
        count = HELD_OUT_SHARE * min(self._tokens_left, meter.flops_left / self._price)
        passes = target.passes(held_out(target, int(min(max(count, FEWEST_HELD_OUT), MOST_HELD_OUT))))
        before = meter.flops
        self._held_out = [(batch, self._boundary.ask_whole(batch)) for batch in passes]
        self._kl = self._measure()
        self._reserve = meter.flops - before
        """Enough FLOPs to measure the KL once more."""

    def run(self) -> None:
        boundary, target = self._boundary, self._target
        tokens, flops = self._for_parts()
        planned = min(tokens, flops / boundary.price_of_parts()) if tokens else 0
        planned += min(self._tokens_left - planned, (self._flops_left - flops) / self._price)
        text = Text(target, self._web, planned, self._replica.start)
        if tokens:
            weights = boundary.part_weights
            plan = self._plan(*self._for_parts(), boundary.price_of_parts(), weights)
            batches = text.batches(plan.steps, plan.size, split_words=boundary.is_at_bottom)
            self._train(plan, 1, "hidden states", batches, boundary.ask_parts, boundary.loss_of_parts, weights)
        plan = self._plan(self._tokens_left, self._flops_left, self._price, self._trained)
        batches = text.batches(int(min(SPARE_BATCHES * plan.steps, self._tokens_left / plan.size)), plan.size)
        self._train(plan, 1, "logits", batches, boundary.ask_whole, boundary.loss_of_whole, self._trained)

    @property
    def _tokens_left(self) -> float:
        return min(self._target.meter.tokens_left, self._most_tokens)

    @property
    def _flops_left(self) -> float:
        return max(self._target.meter.flops_left - self._reserve, 0)

    def _for_parts(self) -> tuple[float, float]:
        """Return the tokens and the FLOPs that go to the secured parts' hidden states alone."""
        boundary, shapes = self._boundary, self._replica.anatomy.shapes
        in_sight, trained = (sum(math.prod(shapes[n]) for n in own) for own in (boundary.part_weights, self._trained))
        if 2 * in_sight < trained:
            return 0, 0
        if not boundary.shows_both:  # The last stage will see no hidden states.
            return self._tokens_left / 2, self._flops_left / 2
        return divide(self._tokens_left, self._flops_left, boundary.price_of_parts(), self._price)

    def _plan(self, tokens: float, flops: float, price: float, weights: list[str]) -> Plan:
        return plan_stage(tokens, flops, price, self._rates.muon_flops(weights), self._attack.epochs)

    def _train(self, plan: Plan, scale: float, *fields: Any) -> None:
        """Train a stage that has these first fields, and undo it unless it lowers the held-out KL."""
        meter, scale = self._target.meter, scale * self._attack.rate
        for _ in range(ATTEMPTS):
            optimizer = partial(self._rates.optimizer, self._kl, scale, plan.muon)
            stage = Stage(*fields, optimizer, SCHEDULE, plan.epochs, clip=1.0, secured_only=True)
            # A stage may overrun its share by a step.
            stage = replace(stage, share=max(1 - (self._reserve + plan.step_flops) / max(meter.flops_left, 1), 0))
            with self._replica.trial(stage.weights) as keep, suppress(FloatingPointError):
                train(self._target, self._replica, stage)
                if (kl := self._measure()) <= self._kl:
                    self._kl = kl
                    keep()
                return
            scale *= CAUTION

    @torch.no_grad()
    def _measure(self) -> float:
        """Return the replica's mean KL from the served model on the held-out queries."""
        return max(torch.cat([self._boundary.kl(batch, seen) for batch, seen in self._held_out]).mean().item(), 0)
