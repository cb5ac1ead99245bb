"""Comparing what an earlier release stored with what is read from it today."""

from places import ROOT

V2 = ROOT / "tests" / "fixtures" / "v2"
"""What the second release wrote."""


def holds(new, old):
    """Whether `new` has every value of `old`, at any depth. It may have more fields."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return all(map(holds, new, old)) and len(new) == len(old) if isinstance(old, list) else new == old
