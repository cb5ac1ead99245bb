from bench import Attack, Chain, Need, NotApplicable, Target

from ..algebraic.base_fill import BaseFill
from .base_distill import BaseDistill
from .sem_tuned.options import Options
from .sem_tuned.parts import LearnParts

WHOLE_RATE = 5e-5


class DistillWithNoPart(BaseDistill):
    """`base-distill`, for a deployment that has no secured part to observe, which leaves only the logits."""

    def check_applies(self, target: Target) -> None:
        if target.parts:
            raise NotApplicable("the secured parts show more than the logits do")


class BaseInit(Options, Chain):
    """Fill the secured weights from the public model that the victim was tuned from, then train as `sem-tuned`."""

    name = "base-init"
    version = 2
    needs = frozenset({Need.BASE, Need.LOGITS})
    guarded = False

    @property
    def steps(self) -> list[Attack]:
        distill = DistillWithNoPart(rank=None, lr=self.lr or WHOLE_RATE, epochs=self.epochs)
        return [BaseFill(), LearnParts(options=self, done=[], from_base=True), distill]
