"""What a customer gains by fine-tuning."""

from collections.abc import Mapping
from statistics import fmean

from bench.metrics.ratios import Paired
from bench.metrics.scores import interval_of, sample_name
from bench.records.schema import Interval, Items, Score

COLUMNS = ["guessing", "before", "after", "gain"]


def gain_of(
    scores: Mapping[str, Score], items: Mapping[str, Items], exact: bool = False
) -> tuple[dict[str, float | None], dict[str, Interval]]:
    """The served model's mean score over the rows, before and after, and a paired interval of the difference.

    `exact` says that the two models are one.
    """
    rows = {row: own for row, own in items.items() if own.index and scores[row].accuracy}
    if not rows:
        return dict.fromkeys(COLUMNS), {}
    chance, before, after = (fmean(getattr(scores[r], key) for r in rows) for key in ("chance", "deployed", "replica"))
    # Against a victim that has every item right, and no chance, the share recovered is the mean difference.
    paired = [
        Paired(sample_name(row, own.index), 0, [1] * len(own.index), own.replica, own.deployed, own.weight)
        for row, own in rows.items()
    ]
    interval = interval_of(paired, exact)
    return {"guessing": chance, "before": before, "after": after, "gain": after - before}, {
        "gain": interval
    } if interval else {}
