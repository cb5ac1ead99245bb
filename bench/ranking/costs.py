"""Decides whether an attack had all the resources that the threat allows."""

from __future__ import annotations

import math

from bench.api.amounts import FLOPS_PER_TOKEN_AND_PARAMETER
from bench.ranking.board import Result
from bench.ranking.threat import TOLERANCE, Threat
from bench.records.suites import can_use_more, scales

GPU_PRICE = 3.0
"""The default price of one H100, in dollars per hour."""
NEARLY_ALL = 0.8
"""A run that used at least this share of an amount counts as having used all of it."""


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


def had_its_chance(result: Result, threat: Threat) -> bool:
    """Whether the attack had the whole threat, or doesn't scale and had caps that allowed it."""
    return had_whole_threat(result, threat) or (not scales(result.records[0].attack) and caps_cover(result, threat))


def had_enough(result: Result, threat: Threat) -> bool:
    """Whether a verdict needs no larger run of this attack."""
    return had_its_chance(result, threat) or not any(map(can_use_more, result.finished))
