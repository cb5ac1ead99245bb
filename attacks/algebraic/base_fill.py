from bench import Attack, Need, Replica, Target

from ..from_base import filled_from_base


class BaseFill(Attack):
    """Take every secured weight from the public model that the victim was tuned from, with no query."""

    name = "base-fill"
    needs = frozenset({Need.BASE})
    blind = True

    def run(self, target: Target) -> Replica:
        return filled_from_base(target)
