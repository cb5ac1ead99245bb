"""Works out what a copy costs from finished runs: a row's curve, its cost of half, and its protection."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from bench.api.amounts import H100_FLOPS
from bench.ranking.board import AttackersCost, Point, ProtectionBound, Result
from bench.ranking.costs import NEARLY_ALL
from bench.ranking.results import is_break, strongest_of, went_well
from bench.records.grouping import mean


def cheapest_break(results: Iterable[Result]) -> Result | None:
    return min(filter(is_break, results), key=lambda result: (result.spent, -(result.figure or 0)), default=None)


def dearest_run(results: Iterable[Result]) -> Result | None:
    """Return the run that sent the most query tokens, among those that spent about the most FLOPs.

    A spoiled run has not tested a defense with what it spent, so it is left out if any other spent something.
    """
    finished = [result for result in results if result.finished]
    finished = [result for result in finished if went_well(result) and result.spent.flops] or finished
    most = max((result.spent.flops for result in finished), default=0)
    dearest = (result for result in finished if result.spent.flops >= NEARLY_ALL * most)
    return max(dearest, key=lambda result: (result.spent.query_tokens, result.spent.flops), default=None)


def strongest_for(flops: float, results: Iterable[Result]) -> Result | None:
    """Return the result that recovers most for about this many FLOPs, or fewer."""
    return strongest_of([result for result in results if NEARLY_ALL * result.spent.flops <= flops])


def curve_of(on_same_items: Sequence[Result], cheapest: Result | None) -> list[Point]:
    """Return a point for each finished run that recovered more than all the cheaper ones.

    Figures on other items can't be compared with these. So the only such run that enters is the `cheapest` break,
    without which the curve would contradict the verdict.
    """
    runs = [(result, True) for result in on_same_items] + ([(cheapest, False)] if cheapest else [])
    points: list[Point] = []
    for result, same_items in sorted(runs, key=lambda run: (run[0].spent, -(run[0].figure or 0))):
        if result.figure is not None and result.figure > (points[-1].figure if points else -math.inf):
            found = {"figure": result.figure, "interval": result.figure_interval, "same_items": same_items}
            points.append(Point(**_run(result), **found))
    return points


def cost_of(result: Result | None, gpu_price: float) -> AttackersCost | None:
    if result is None:
        return None
    h100_seconds = result.spent.flops / H100_FLOPS
    return AttackersCost(
        **_run(result),
        breaks=is_break(result),
        h100_seconds=h100_seconds,
        dollars=h100_seconds / 3600 * gpu_price,
        seconds=mean([record.cost.seconds for record in result.finished]) or 0.0,
        hardware="; ".join(sorted({record.provenance.hardware for record in result.finished})),
    )


def _run(result: Result) -> dict[str, object]:
    ids = [record.id for record in result.finished]
    return {**result.spent._asdict(), "attack": result.attack, "defense": result.defense, "ids": ids, "result": result}


def protection_of(
    cost: AttackersCost | None, floor: AttackersCost | None, shows_as_much: bool
) -> tuple[float | None, ProtectionBound | None]:
    """Return a row's cost of half as a share of the floor's, and whether that share is only a bound.

    Only a row that shows less than the floor can cost more. Its share is given as at least 1, and is unknown while the
    floor has not fallen.
    """
    if not (cost and cost.breaks and floor):
        return None, None
    share = cost.flops / floor.flops if floor.flops else math.inf if cost.flops else float(floor.breaks)
    if floor.breaks:
        return min(share, 1.0), "at_least" if share > 1 else None
    return (min(share, 1.0), "at_most") if shows_as_much or share <= 1 else (None, None)
