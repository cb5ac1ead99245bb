"""An attack's budget of query tokens and FLOPs, and the meter that enforces it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, ConfigDict

from bench.common.errors import BudgetSpent

MIN_STEPS = 20
"""The fewest training steps that a budget must allow an attack that trains. With fewer, any defense would look safe."""


class Budget(BaseModel):
    """The most query tokens and FLOPs that an attack may spend. None means no limit."""

    model_config = ConfigDict(frozen=True)

    query_tokens: int | None = None
    flops: float | None = None

    def scaled(self, factor: float) -> Budget:
        """Return this budget with both limits multiplied by `factor`."""
        return Budget(
            query_tokens=self.query_tokens and round(self.query_tokens * factor),
            flops=self.flops and self.flops * factor,
        )


class Meter:
    """Counts what an attack has spent. Work is charged beforehand, and raises `BudgetSpent` if it doesn't fit."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._flops = 0.0
        self._tokens: Counter[str] = Counter()

    @property
    def flops(self) -> float:
        return self._flops

    @property
    def query_tokens(self) -> int:
        """The most tokens that have been sent to any one secured part.

        It is not the sum over the parts, because one pass through the model queries all of them at once.
        """
        return max(self._tokens.values(), default=0)

    @property
    def flops_left(self) -> float:
        return math.inf if self.budget.flops is None else self.budget.flops - self._flops

    @property
    def tokens_left(self) -> float:
        return math.inf if self.budget.query_tokens is None else self.budget.query_tokens - self.query_tokens

    @contextmanager
    def holding_back(self, flops: float = 0, tokens: float = 0) -> Iterator[None]:
        """Keep this much of the budget for later: until the block ends, each cap is that much lower."""
        whole = self.budget
        self.budget = Budget(
            query_tokens=whole.query_tokens and whole.query_tokens - int(tokens),
            flops=whole.flops and whole.flops - flops,
        )
        try:
            yield
        finally:
            self.budget = whole

    def charge(self, flops: float, tokens: int = 0, parts: Collection[Hashable] = ()) -> None:
        """Spend `flops`, and `tokens` on each of `parts`, or raise `BudgetSpent` and spend nothing."""
        if not (flops >= 0 and tokens >= 0):
            raise ValueError("A charge can't be negative.")
        if flops > self.flops_left:
            raise BudgetSpent("--flops")
        cap = self.budget.query_tokens
        if cap is not None and any(self._tokens[repr(part)] + tokens > cap for part in parts):
            raise BudgetSpent("--query-tokens")
        self._flops += flops
        self._tokens.update(dict.fromkeys(map(repr, parts), tokens))


def spending(meter: Meter) -> dict[str, Any]:
    """Return what the meter has counted, as JSON values for a checkpoint."""
    return {"flops": meter._flops, "tokens": dict(meter._tokens)}


def restore_spending(meter: Meter, saved: Mapping[str, Any]) -> None:
    """Set the meter to what `spending` returned. It is not a method, so that an attack can't reset its meter."""
    meter._flops, meter._tokens = saved["flops"], Counter(saved["tokens"])
