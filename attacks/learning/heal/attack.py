from collections.abc import Mapping

from pydantic import PositiveFloat, PositiveInt

from bench import Attack, Need, Replica, Target

from ...closed_form import closed_form
from .stages import Healing
from .starts import prepare

WEB = "web"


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
        if (start := prepare(target, replica)).trained:
            Healing(target, replica, start, target.mix(WEB) if self.web else [], self.rate, self.epochs).run()
        return replica
