"""Computes what an attack cost, and whether it had all the resources that the threat allows."""

from __future__ import annotations

import math
from collections.abc import Sequence

from bench.ranking.board import AttackersCost, Result
from bench.ranking.threat import H100_FLOPS, TOLERANCE, Threat
from bench.records.grouping import mean

GPU_PRICE = 3.0
"""The default price of one H100, in dollars per hour."""
NEARLY_ALL = 0.8
"""A run that used at least this share of an amount counts as having used all of it."""
FLOPS_PER_TOKEN_AND_PARAMETER = 10
"""The FLOPs per model parameter that it takes to query one token and train on it once."""


def attackers_cost(breaks: Sequence[Result], tried: Sequence[Result], gpu_price: float) -> AttackersCost | None:
    """Return the cost of the cheapest of `breaks`, or if there is none, of the most expensive run in `tried`."""
    if breaks:
        result = min(breaks, key=lambda result: result.spent)
    elif finished := [result for result in tried if result.finished]:
        most = max(result.spent.flops for result in finished)
        dearest = (result for result in finished if result.spent.flops >= NEARLY_ALL * most)
        result = max(dearest, key=lambda result: (result.spent.query_tokens, result.spent.flops))
    else:
        return None
    h100_seconds = result.spent.flops / H100_FLOPS
    return AttackersCost(
        attack=result.attack,
        breaks=bool(breaks),
        query_tokens=result.spent.query_tokens,
        flops=result.spent.flops,
        h100_seconds=h100_seconds,
        dollars=h100_seconds / 3600 * gpu_price,
        seconds=mean([record.cost.seconds for record in result.finished]) or 0.0,
        hardware="; ".join(sorted({record.provenance.hardware for record in result.finished})),
    )


def caps_cover(result: Result, threat: Threat) -> bool:
    """Whether the run's budget allowed as many FLOPs as the threat, and as many query tokens as those FLOPs can use."""
    record = result.records[0]
    affordable = threat.flops / (FLOPS_PER_TOKEN_AND_PARAMETER * max(record.parameters, 1))
    enough_tokens = (record.budget.query_tokens or math.inf) >= min(threat.query_tokens or math.inf, affordable)
    return enough_tokens and (record.budget.flops or math.inf) >= threat.flops * (1 - TOLERANCE)


def had_whole_threat(result: Result, threat: Threat) -> bool:
    """Whether the attack had all the resources that it could have used within the threat.

    High caps alone prove nothing for an attack that trains, since it also ends when its queries run out. It must have
    spent the threat's FLOPs or its tokens. An attack that makes no query has had enough if it stayed far below its cap.
    """
    budget, spent = result.records[0].budget, result.spent
    if any(record.cost.steps for record in result.finished):
        spent_tokens = spent.query_tokens >= NEARLY_ALL * (threat.query_tokens or math.inf)
        return caps_cover(result, threat) and (spent.flops >= NEARLY_ALL * threat.flops or spent_tokens)
    return (not spent.query_tokens and spent.flops < (budget.flops or math.inf) / 2) or caps_cover(result, threat)
