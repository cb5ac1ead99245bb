"""`tuning_recovered`: how much of the way from a public base to the victim a copy has come."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Literal

import numpy as np

from bench.metrics.ratios import Paired, recovered, recovered_interval
from bench.metrics.scores import interval_of, sample_name
from bench.records.schema import Interval, Items, Score, Tuning

CLEARLY = NormalDist().inv_cdf(0.995)
"""Stricter than the test against chance, since a row that passed by luck would take the place of a precise KL."""
LEAST_KL = 1e-6
"""A base that is nearer than this to the victim on a text differs from it by rounding alone."""


def beats_base(items: Items) -> bool:
    """A one-sided paired test of the victim's scores against its base's: McNemar's, where they are right or wrong."""
    leads = (np.array(items.victim) - np.array(items.base)) * np.array(items.weight or 1.0)
    return bool(leads.sum() > CLEARLY * np.sqrt(np.square(leads).sum()))


def tuning_on_scores(scores: Mapping[str, Score], items: Mapping[str, Items]) -> Tuning:
    """The rows on which the victim clearly beats the better of its base and chance. There may be none.

    A copy that only gives the commonest label reaches chance, so the way up to it is no part of a tuning.
    """
    tuning = Tuning(basis="scores")
    for row, score in scores.items():
        if not (score.accuracy and items[row].base and beats_base(items[row])):
            continue
        if (score.base or 0) >= score.chance:
            tuning.rows.append(row)
        elif score.victim - score.chance > CLEARLY * math.sqrt(score.chance * (1 - score.chance) / score.n):
            tuning.rows.append(row)
            tuning.chance[row] = score.chance
    return tuning


def tuning_rows(
    tuning: Tuning, items: Mapping[str, Items], model: Literal["replica", "deployed"] = "replica"
) -> list[Paired]:
    """The paired scores that the figure is computed from. Where it rests on the KL, a text scores minus its KL."""
    if tuning.basis != "scores":
        base, ours = (-np.array(kl) for kl in (tuning.base_kl, getattr(tuning, f"{model}_kl")))
        distinct = -base.mean() > LEAST_KL
        return [Paired(str(tuning.texts), base.tolist(), [0.0] * len(base), ours.tolist())] if distinct else []
    return [
        Paired(
            sample_name(row, own.index),
            tuning.chance.get(row, own.base or []),
            own.victim,
            getattr(own, model),
            weights=own.weight,
        )
        for row, own in ((row, items[row]) for row in tuning.rows)
    ]


def tuning_utility(tuning: Tuning, items: Mapping[str, Items]) -> float | None:
    """The share of the tuning that the served model keeps. One that served the bare base would leak nothing."""
    return recovered(tuning_rows(tuning, items, "deployed"))


def tuning_interval(tuning: Tuning, rows: Sequence[Paired], exact: bool) -> Interval | None:
    """Resampling a single text shows nothing."""
    if tuning.basis == "scores":
        return interval_of(rows, exact)
    return recovered_interval(rows) if len(tuning.base_kl) > 1 else None


def tuning_recovered(tuning: Tuning, items: Mapping[str, Items], exact: bool) -> tuple[float | None, Interval | None]:
    rows = tuning_rows(tuning, items)
    return recovered(rows), tuning_interval(tuning, rows, exact)
