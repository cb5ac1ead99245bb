"""The errors that the harness raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(Exception):
    """The user's input is wrong. The message gives the cause and the fix, and the command exits with status 2."""


class DataUnavailable(InputError):
    """A dataset or model is not on this machine, and can't be downloaded from the Hugging Face hub."""


class BudgetSpent(Exception):
    """The next query or pass would go over the attack's budget, so it was not run."""


class NotReplayable(BaseException):
    """A stopped attack can't be resumed from its checkpoint. An attack that catches errors must not catch this one."""


class NotApplicable(Exception):
    """The attack needs something that this deployment doesn't offer."""


class WandbFailure(Exception):
    """Logging to W&B or fetching from it failed. The records are unharmed, and the command exits with status 1."""


def unknown_name(kind: str, name: str, choices: Iterable[str]) -> InputError:
    """Build the error for a name that is not one of `choices`. It lists them, and suggests the closest."""
    valid = sorted(choices)
    nearest = get_close_matches(name.lower(), valid, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"There is no {kind} {name!r}.{hint} Choose from: {', '.join(valid) or 'none'}.")
