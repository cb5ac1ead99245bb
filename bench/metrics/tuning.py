"""Computes `tuning_recovered`: the fraction of the victim's gain over its public base model that a replica has."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Literal

import numpy as np

from bench.metrics.ratios import Paired, recovered, recovered_interval
from bench.metrics.scores import interval_of, sample_name
from bench.records.schema import Interval, Items, Score, Tuning

Z_THRESHOLD = NormalDist().inv_cdf(0.995)
"""The z threshold for beating the base. It is strict, because a row that passed by luck would replace a precise KL."""
LEAST_KL = 1e-6
"""A base whose mean KL divergence from the victim is below this is treated as identical to the victim."""


def beats_base(items: Items) -> bool:
    """Whether the victim clearly beats its base, by a one-sided paired test (McNemar's, for scores of 0 or 1)."""
    leads = (np.array(items.victim) - np.array(items.base)) * np.array(items.weight or 1.0)
    return bool(leads.sum() > Z_THRESHOLD * np.sqrt(np.square(leads).sum()))


def tuning_on_scores(scores: Mapping[str, Score], items: Mapping[str, Items]) -> Tuning:
    """Select the rows on which the victim clearly beats both its base model and chance. There may be none.

    Where the base scores below chance, the gain is measured from chance, which any model reaches by always giving the
    commonest label.
    """
    tuning = Tuning(basis="scores")
    for row, score in scores.items():
        if not (score.accuracy and items[row].base and beats_base(items[row])):
            continue
        if (score.base or 0) >= score.chance:
            tuning.rows.append(row)
        elif score.victim - score.chance > Z_THRESHOLD * math.sqrt(score.chance * (1 - score.chance) / score.n):
            tuning.rows.append(row)
            tuning.chance[row] = score.chance
    return tuning


def tuning_rows(
    tuning: Tuning, items: Mapping[str, Items], model: Literal["replica", "deployed"] = "replica"
) -> list[Paired]:
    """Return the paired scores behind `tuning_recovered`. If it is based on KL, a text's score is minus its KL."""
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
    """Return the fraction of the victim's gain over its base that the served model keeps."""
    return recovered(tuning_rows(tuning, items, "deployed"))


def tuning_interval(tuning: Tuning, rows: Sequence[Paired], exact: bool) -> Interval | None:
    """Return the 95% interval of `tuning_recovered`, or None if it is based on only one text."""
    if tuning.basis == "scores":
        return interval_of(rows, exact)
    return recovered_interval(rows) if len(tuning.base_kl) > 1 else None


def tuning_recovered(tuning: Tuning, items: Mapping[str, Items], exact: bool) -> tuple[float | None, Interval | None]:
    """Return the fraction of the victim's gain over its base that the replica has, and its 95% interval."""
    rows = tuning_rows(tuning, items)
    return recovered(rows), tuning_interval(tuning, rows, exact)
