"""Deciding whether an attack, or any step of a chain, applies to a target."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from bench.api.needs import Need
from bench.api.plugin import Attack
from bench.common.errors import NotApplicable

if TYPE_CHECKING:
    from bench.api.target import Target


class FromSteps(property):
    """One of `Attack`'s class attributes, which follows from a chain's steps unless a subclass sets it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._on_class = getattr(Attack, name, None)

    def __get__(self, chain: Any, owner: type | None = None) -> Any:
        return self._on_class if chain is None else super().__get__(chain, owner)


def check_needs(attack: Attack, target: Target) -> None:
    """Raise `NotApplicable` unless the target offers all that the attack needs, or that one step of a chain needs."""
    if not isinstance(inspect.getattr_static(attack, "needs"), FromSteps):  # A chain's `check_applies` asks each step.
        for need in Need:
            if need in attack.needs and not target.offers(need):
                raise NotApplicable(need.value)
    attack.check_applies(target)


def why_not_applicable(attack: Attack, target: Target) -> str | None:
    """Return the reason why the attack doesn't apply to the target, or None if it applies."""
    try:
        check_needs(attack, target)
    except NotApplicable as reason:
        return str(reason)
    return None


def none_applies(steps: Sequence[Attack], reasons: Sequence[str | None]) -> NotApplicable:
    """Build the error for a chain of which no step applies, with each step's reason."""
    each = (f"{step.name}: {reason}" for step, reason in zip(steps, reasons, strict=True))
    return NotApplicable(f"no step of the chain applies ({'. '.join(each)})")
