from bench import Need, Replica, Target

from ..from_base import filled_from_base
from .base_distill import BaseDistill
from .sem_tuned.attack import SEMTuned

WHOLE_RATE = 5e-5


class BaseInit(SEMTuned):
    """Fill the secured weights from the public model that the victim was tuned from, then train as `sem-tuned`."""

    name = "base-init"
    version = 2
    needs = frozenset({Need.BASE, Need.LOGITS})

    first_rate = 0.004  # The weights start close to the victim's.

    def run(self, target: Target) -> Replica:
        if not target.parts:  # Pads hide every product, and leave only the logits to learn from.
            return BaseDistill(rank=None, lr=self.lr or WHOLE_RATE, epochs=self.epochs).run(target)
        return self.learn(target, filled_from_base(target))
