"""What an attack may require of a deployment."""

from enum import Enum


class Need(Enum):
    """A requirement of an attack. Its value is the reason that is recorded when a deployment doesn't meet it."""

    LOGITS = "the deployment gives no logits"
    PART = "the deployment has no secured part whose inputs or outputs can be seen inside the model"
    RELEASE = "the deployment releases no transformed weights"
    BASE = "no public base model was given; name one with --base"


def offered(*, part: bool, release: bool, base: bool) -> frozenset[Need]:
    """Return the needs that a deployment meets. Every deployment gives logits."""
    given = {Need.LOGITS: True, Need.PART: part, Need.RELEASE: release, Need.BASE: base}
    return frozenset(need for need, has in given.items() if has)
