"""Small attacks that each behave in one way as a chain's step. Runs load this file as a plugin."""

import torch

import bench
from bench import Attack, Need


class Shrink(Attack):
    """Shrink the random matrices in place, so that they do less harm."""

    name = "shrink"
    aims = frozenset({"shrinkable"})

    note: str = ""

    def run(self, target):
        replica = target.replica()
        for name in target.secured:
            if replica.weights[name].ndim > 1:
                replica.weights[name].data.mul_(0.1)
        return replica


class Spoil(Attack):
    """Overwrite every weight, untie the head, add a start token, and then end as `how` says."""

    name = "spoil"
    aims = frozenset({"spoilable"})

    how: str = "returns"

    def run(self, target):
        return self.refine(target, target.replica())

    def refine(self, target, replica):
        replica.untie()
        replica.start = min(target.codec.possible_starts)
        size = torch.nan if self.how == "diverges" else 3
        for name, shape in target.anatomy.shapes.items():
            replica.load({name: size * torch.randn(shape, generator=target.generator)})
        if self.how == "diverges":
            raise FloatingPointError
        if self.how == "overspends":
            target.meter.charge(2 * target.meter.flops_left)
        return replica


class Learn(Attack):
    """Distil into the secured weights. With `leave`, first waste all but that many FLOPs."""

    name = "learn"
    needs = frozenset({Need.LOGITS})
    aims = frozenset({"learnable"})

    lr: float = 0.01
    batch: int = 4
    leave: float | None = None

    def run(self, target):
        return self.refine(target, target.replica())

    def refine(self, target, replica):
        if self.leave is not None:
            target.meter.charge(target.meter.flops_left - self.leave)
        stage = bench.Stage(
            name=self.name,
            batches=bench.Batch.group(target.queries, self.batch),
            ask=target.logits,
            loss=lambda batch, answer: bench.kl_divergence(answer.read(), replica.logits(batch)),
            weights=target.secured,
            optimizer=bench.adamw(self.lr),
        )
        bench.train(target, replica, stage)
        return replica


class Climb(Learn):
    """Scales, and trains in a trial that it keeps or not."""

    name = "climb"
    scales = True

    keeps: bool = True

    def run(self, target):
        return self.refine(target, target.replica())

    def refine(self, target, replica):
        with replica.trial(target.secured) as keep:
            super().refine(target, replica)
            if self.keeps:
                keep()
        return replica


class FromBase(Learn):
    """Needs a base, so that it doesn't apply without one."""

    name = "from-base"
    needs = frozenset({Need.BASE})
    aims = frozenset({"based"})


class Sized(Learn):
    """Sizes itself to the budget, and returns without a word if under a third of it is left."""

    name = "sized"
    aims = frozenset({"sizeable"})

    def refine(self, target, replica):
        return replica if target.meter.flops_left < target.meter.budget.flops / 3 else super().refine(target, replica)
