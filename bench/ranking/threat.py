"""Defines and parses the threat: the resources that a customer can spend on copying a model. Verdicts assume it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from decimal import ROUND_CEILING, Context

from pydantic import BaseModel, ConfigDict, computed_field

from bench.api.amounts import H100_FLOPS, SECONDS, parse_amount
from bench.api.budget import Budget
from bench.common.errors import InputError

TOLERANCE = 1e-3
"""The relative difference within which FLOPs count as equal, so that a budget can be written with four digits."""

ThreatSpec = str | Sequence[str]
"""One or two values of `--threat`."""


class Threat(BaseModel):
    """An attacker's resources: compute, in seconds of one H100, and optionally a limit on query tokens."""

    model_config = ConfigDict(frozen=True)

    h100_seconds: float = 3600.0
    query_tokens: int | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def flops(self) -> float:
        return self.h100_seconds * H100_FLOPS

    @property
    def budget(self) -> Budget:
        """The largest budget that the threat allows."""
        return Budget(flops=self.flops, query_tokens=self.query_tokens)

    def allows(self, flops: float, query_tokens: float) -> bool:
        """Whether a customer could spend this much."""
        return flops <= self.flops * (1 + TOLERANCE) and query_tokens <= (self.query_tokens or math.inf)


def as_time(seconds: float) -> str:
    """Write a time as `--threat` and `--budget` read it, such as "1h" or "0.50536s", rounded up."""
    whole = [unit for unit, size in SECONDS.items() if seconds >= size and round(seconds, 6) % size == 0]
    if whole:
        return f"{seconds / SECONDS[whole[-1]]:.0f}{whole[-1]}"
    return f"{Context(prec=5, rounding=ROUND_CEILING).create_decimal(f'{seconds:.12g}'):f}s"


def parse_threat(spec: ThreatSpec) -> Threat:
    """Parse the values of `--threat`: at most one time (by default an hour) and one number of query tokens."""
    given: dict[str, float] = {}
    for value in spec if isinstance(spec, list | tuple) else [spec]:
        field, amount = parse_amount(value, "--threat")
        if given.setdefault(field, amount) != amount:
            kind = "times" if field == "h100_seconds" else "numbers of tokens"
            raise InputError(f"--threat names two {kind}. Give one time, and at most one number of query tokens.")
    return Threat.model_validate(given)
