"""One model's scores, as `bench eval` prints them."""

from collections.abc import Mapping
from typing import Any

from rich.table import Table

from bench.report import formats
from bench.report.formats import number, percent
from bench.tasks.task import Outcome

Results = Mapping[str, Mapping[str, Outcome]]


def outcome_json(results: Results) -> dict[str, Any]:
    """By task. A task with several rows gives its first, and all of them under `rows`."""
    found = {}
    for task, outcomes in results.items():
        rows = {row: outcome.model_dump(mode="json") for row, outcome in outcomes.items()}
        found[task] = {**next(iter(rows.values())), **({"rows": rows} if len(rows) > 1 else {})}
    return found


def outcome_table(results: Results) -> Table:
    table = formats.table("task", "metric", "shots", "items", "chance", "score", left=2)
    for outcomes in results.values():
        for row, found in outcomes.items():
            figures = (
                [percent(found.chance), percent(found.score)]
                if found.kind == "accuracy"
                else ["-", number(found.score)]
            )
            table.add_row(row, found.metric, str(found.shots), f"{found.n:,} of {found.total:,}", *figures)
    return table
