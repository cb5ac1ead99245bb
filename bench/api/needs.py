"""What an attack can't do without."""

from enum import Enum


class Need(Enum):
    """The value is the reason given for a cell that lacks it."""

    LOGITS = "the deployment gives no logits"
    PART = "the deployment has no secured part whose inputs or outputs can be seen inside the model"
    RELEASE = "the deployment releases no transformed weights"
    BASE = "no public base model was given; name one with --base"


def offered(*, part: bool, release: bool, base: bool) -> frozenset[Need]:
    """What a deployment offers. Every one gives logits."""
    given = {Need.LOGITS: True, Need.PART: part, Need.RELEASE: release, Need.BASE: base}
    return frozenset(need for need, has in given.items() if has)
