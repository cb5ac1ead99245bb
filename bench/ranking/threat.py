"""Defines and parses the threat: the resources that a customer can spend on copying a model. Verdicts assume it."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict, computed_field

from bench.common.errors import InputError

H100_FLOPS = 0.4 * 989.4e12
"""Assumed H100 throughput, in FLOP/s: 40% of the card's peak on dense 16-bit matrix products."""
TOLERANCE = 1e-3
"""The relative difference within which FLOPs count as equal, so that a budget can be written with four digits."""

SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86_400}
_TOKENS = {"": 1, "k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9}
_AMOUNT = re.compile(r"(\d[\d_]*\.?\d*|\.\d+)([eE][+-]?\d+)?\s*([A-Za-z]*)")
_FORMS = "Give a time, such as 30s, 10min or 1h, or a number of query tokens, such as 400k or 10M."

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

    def allows(self, flops: float, query_tokens: float) -> bool:
        """Whether a customer could spend this much."""
        return flops <= self.flops * (1 + TOLERANCE) and query_tokens <= (self.query_tokens or math.inf)


def parse_threat(spec: ThreatSpec) -> Threat:
    """Parse the values of `--threat`: at most one time (by default an hour) and one number of query tokens."""
    given: dict[str, float] = {}
    for value in spec if isinstance(spec, list | tuple) else [spec]:
        field, amount = _parse_amount(str(value).strip())
        if given.setdefault(field, amount) != amount:
            kind = "times" if field == "h100_seconds" else "numbers of tokens"
            raise InputError(f"--threat names two {kind}. Give one time, and at most one number of query tokens.")
    return Threat.model_validate(given)


def _parse_amount(text: str) -> tuple[str, float]:
    """Return the field of `Threat` that the text sets, and its value."""
    if match := _AMOUNT.fullmatch(text):
        number, unit = float(match[1].replace("_", "") + (match[2] or "")), match[3]
        if unit == "m":
            raise InputError(f"--threat {text} may mean minutes or millions of tokens. Write min or M.")
        if unit in SECONDS and 0 < number < 1e15:
            return "h100_seconds", number * SECONDS[unit]
        if unit in _TOKENS and 1 <= number * _TOKENS[unit] < 1e30:
            return "query_tokens", round(number * _TOKENS[unit])
    raise InputError(f"--threat can't be {text!r}. {_FORMS}")
