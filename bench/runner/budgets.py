"""Turns the values of `--budget` into budgets, and lists the rungs that `--attack auto` climbs to the largest."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from bench.api.amounts import FLOPS_PER_TOKEN_AND_PARAMETER, FORMS, H100_FLOPS, parse_amount
from bench.api.budget import Budget
from bench.common.errors import InputError

if TYPE_CHECKING:  # It imports torch, which the leaderboard does without.
    from bench.models.size import Shape

RUNG_FACTOR = 4
"""Each rung has this many times the FLOPs of the one below."""
NEARLY_THE_LAST = 0.9
"""A rung that has this share of the last one's FLOPs is left out, since it would double the work for one point."""
SMALLEST_SUPPLY = 65_536
"""However few its FLOPs, an attack may choose among this many tokens."""
FEWEST_TOKENS = 100
"""No attack can work with fewer query tokens, so a smaller number is most likely a time without its unit."""


def parse_budgets(
    values: Iterable[object], query_tokens: int | None = None, flops: float | None = None
) -> list[Budget]:
    """Return the caps that each value of `--budget` names, with the cap that was given directly beside it.

    A time goes with `query_tokens`, and a number of tokens with `flops`. To set one cap twice raises `InputError`.
    """
    budgets = []
    for value in values:
        unit, amount = parse_amount(value, "--budget")
        is_time = unit == "h100_seconds"
        if flops if is_time else query_tokens:
            cap, flag = ("FLOPs", "--flops") if is_time else ("query tokens", "--query-tokens")
            raise InputError(f"--budget {value} and {flag} both set the cap on {cap}. Leave one out.")
        if not is_time and amount < FEWEST_TOKENS:
            raise InputError(f"--budget {value} is a number of query tokens, and too few for any attack. {FORMS}")
        caps = (query_tokens, amount * H100_FLOPS) if is_time else (int(amount), flops)
        budgets.append(Budget(query_tokens=caps[0], flops=caps[1]))
    return budgets


def sized(budgets: Iterable[Budget], parameters: int) -> list[Budget]:
    """Give each budget that names only tokens the FLOPs to learn from them once. Return all, the smallest first."""

    def with_flops(budget: Budget) -> Budget:
        flops = budget.flops or FLOPS_PER_TOKEN_AND_PARAMETER * parameters * (budget.query_tokens or 0)
        return Budget(query_tokens=budget.query_tokens, flops=flops)

    return sorted(set(map(with_flops, budgets)), key=size)


def size(budget: Budget) -> tuple[float, float]:
    """Return the key by which budgets are ordered: their FLOPs, and then their query tokens."""
    return budget.flops or math.inf, budget.query_tokens or math.inf


def query_supply(budget: Budget, shape: Shape) -> int | None:
    """Return how many tokens of a mix an attack can put to use, so that no more is tokenized. None means all of it.

    Without a cap on tokens, it is what the FLOPs pay for at the lowest price: to query one layer and train one.
    """
    if budget.query_tokens or not budget.flops:
        return budget.query_tokens
    return max(math.ceil(budget.flops / (8 * shape.layer_parameters)), SMALLEST_SUPPLY)


def ladder(first: Budget, budgets: Sequence[Budget]) -> list[Budget]:
    """Return the rungs from the profile's budget, `first`, to the largest of `budgets`.

    The rungs between them have the last one's cap on query tokens. A budget below `first` is the only rung.
    """
    last = max(budgets, key=size, default=first)
    if size(last) <= size(first):
        return [last]
    rungs = [first]
    while (flops := RUNG_FACTOR * size(rungs[-1])[0]) < NEARLY_THE_LAST * size(last)[0]:
        rungs.append(Budget(query_tokens=last.query_tokens, flops=flops))
    return [*rungs, last]
