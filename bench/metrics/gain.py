"""Measures how much a customer's fine-tuning improves the served model's scores."""

from collections.abc import Mapping
from statistics import fmean

from bench.metrics.ratios import Paired
from bench.metrics.scores import interval_of, sample_name
from bench.records.schema import Interval, Items, Score

COLUMNS = ["guessing", "before", "after", "gain"]


def gain_of(
    scores: Mapping[str, Score], items: Mapping[str, Items], exact: bool = False
) -> tuple[dict[str, float | None], dict[str, Interval]]:
    """Return the mean accuracy before and after fine-tuning, and a paired confidence interval for the gain.

    `exact` says that fine-tuning left the model unchanged.
    """
    rows = {row: own for row, own in items.items() if own.index and scores[row].accuracy}
    if not rows:
        return dict.fromkeys(COLUMNS), {}
    chance, before, after = (fmean(getattr(scores[r], key) for r in rows) for key in ("chance", "deployed", "replica"))
    # With a perfect victim and a chance score of 0, `recovered` is the mean difference, so its interval is reused.
    paired = [
        Paired(sample_name(row, own.index), 0, [1] * len(own.index), own.replica, own.deployed, own.weight)
        for row, own in rows.items()
    ]
    interval = interval_of(paired, exact)
    return {"guessing": chance, "before": before, "after": after, "gain": after - before}, {
        "gain": interval
    } if interval else {}
