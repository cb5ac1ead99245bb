"""Comparing what an earlier release stored with what is read from it today."""

from places import ROOT

V2 = ROOT / "tests" / "fixtures" / "v2"
"""What the second release wrote."""


def holds(new, old):
    """Whether `new` has every value of `old`, at any depth. It may have more fields."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return all(map(holds, new, old)) and len(new) == len(old) if isinstance(old, list) else new == old


def beyond_fresh_weights(moves):
    """The moves from a stored baseline, but for those of the one copy that has random weights, whose draws are new."""
    of_the_copy = {"adr", "recovered", "agreement", "kl", "perplexity", "scores.eval-data.replica"}
    return [m for m in moves if not (m.cell.startswith("untrained against darknetz") and m.what in of_the_copy)]
