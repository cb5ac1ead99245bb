"""Parses the amounts that `--budget` and `--threat` take: a time of one H100's arithmetic, or query tokens."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from bench.common.errors import InputError

H100_FLOPS = 0.4 * 989.4e12
"""Assumed H100 throughput, in FLOP/s: 40% of the card's peak on dense 16-bit matrix products."""
FLOPS_PER_TOKEN_AND_PARAMETER = 10
"""The FLOPs per model parameter that it takes to query one token and train on it once."""

SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86_400}
_TIMES = {"ms": 1e-3, **SECONDS}
_TOKENS = {"": 1, "k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9}
_AMOUNT = re.compile(r"(\d[\d_]*\.?\d*|\.\d+)([eE][+-]?\d+)?\s*([A-Za-z]*)")
FORMS = "Give a time, such as 30s, 10min or 1h, or a number of query tokens, such as 400k or 10M."


class Amount(NamedTuple):
    """A number of seconds of one H100's arithmetic, or a number of query tokens."""

    unit: Literal["h100_seconds", "query_tokens"]
    value: float


def parse_amount(given: object, flag: str) -> Amount:
    """Parse a time such as `30s` or a number of tokens such as `1M`. `flag` names its source in an `InputError`."""
    text = str(given).strip()
    if match := _AMOUNT.fullmatch(text):
        number, unit = float(match[1].replace("_", "") + (match[2] or "")), match[3]
        if unit == "m":
            raise InputError(f"{flag} {text} may mean minutes or millions of tokens. Write min or M.")
        if unit in _TIMES and 0 < number < 1e15:
            return Amount("h100_seconds", number * _TIMES[unit])
        if unit in _TOKENS and 1 <= number * _TOKENS[unit] < 1e30:
            return Amount("query_tokens", round(number * _TOKENS[unit]))
    raise InputError(f"{flag} can't be {text!r}. {FORMS}")
