from bench import Attack, Need, Replica, Target

from ..from_base import fill_from_base, filled_from_base
from ..status import still_random


class BaseFill(Attack):
    """Take every secured weight from the public model that the victim was tuned from, with no query."""

    name = "base-fill"
    needs = frozenset({Need.BASE})
    blind = True

    def run(self, target: Target) -> Replica:
        return filled_from_base(target)

    def refine(self, target: Target, replica: Replica) -> Replica:
        fill_from_base(target, replica, still_random(target, replica))
        return replica
