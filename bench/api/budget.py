"""What an attack may spend, and the meter that holds it to that."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict

from bench.common.errors import BudgetSpent

MIN_STEPS = 20
"""With fewer steps an attack is starved, and would make any defense look safe."""


class Budget(BaseModel):
    """Caps; None is no cap."""

    model_config = ConfigDict(frozen=True)

    query_tokens: int | None = None
    flops: float | None = None

    def times(self, factor: float) -> Budget:
        return Budget(
            query_tokens=self.query_tokens and round(self.query_tokens * factor),
            flops=self.flops and self.flops * factor,
        )


class Meter:
    """Charges before work is done, and refuses what doesn't fit."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._flops = 0.0
        self._tokens: Counter[str] = Counter()

    @property
    def flops(self) -> float:
        return self._flops

    @property
    def query_tokens(self) -> int:
        """One pass through the model shows every secured part at once, so this counts the busiest part's tokens."""
        return max(self._tokens.values(), default=0)

    @property
    def flops_left(self) -> float:
        return math.inf if self.budget.flops is None else self.budget.flops - self._flops

    @property
    def tokens_left(self) -> float:
        return math.inf if self.budget.query_tokens is None else self.budget.query_tokens - self.query_tokens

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
    """As JSON values, for a checkpoint. It is no member, so that an attack can't wind its own meter back."""
    return {"flops": meter._flops, "tokens": dict(meter._tokens)}


def restore_spending(meter: Meter, saved: Mapping[str, Any]) -> None:
    meter._flops, meter._tokens = saved["flops"], Counter(saved["tokens"])
