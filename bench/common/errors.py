"""The errors that the harness raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(Exception):
    """Something that the user gave is wrong. The message holds the cause and the fix; the command exits with 2."""


class DataUnavailable(InputError):
    """A dataset is neither in the data folder nor within reach on the hub."""


class BudgetSpent(Exception):
    """The next query or pass would go over the attack's budget, so it was not run."""


class NotReplayable(BaseException):
    """An attack can't be brought back to where it was stopped. One that catches errors must let this pass."""


class NotApplicable(Exception):
    """The attack needs something that this deployment doesn't offer."""


class WandbFailure(Exception):
    """W&B, or the way to it, failed. The records are unharmed; the command exits with 1."""


def unknown(kind: str, name: str, choices: Iterable[str]) -> InputError:
    """The error for a mistyped name, with the nearest valid one."""
    valid = sorted(choices)
    nearest = get_close_matches(name.lower(), valid, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"There is no {kind} {name!r}.{hint} Choose from: {', '.join(valid) or 'none'}.")
