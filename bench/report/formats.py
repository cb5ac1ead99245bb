"""Formats numbers for people, and creates the rich console and tables that commands print with."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from bench.api.budget import Budget


def console() -> Console:
    """Return a console that doesn't interpret markup or emoji codes, so that users' text is printed as it is."""
    out = Console(markup=False, highlight=False, emoji=False)
    if not out.is_terminal:
        out.width = 160
    return out


def table(*headers: str, title: str | None = None, left: int = 1) -> Table:
    """Return an empty table that wraps long cells. Its first `left` columns are left-aligned, the others right."""
    made = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, min_width=len(title or ""))
    for number, header in enumerate(headers):
        made.add_column(header, justify="left" if number < left else "right", overflow="fold")
    return made


def one_line(text: str) -> str:
    """Replace line breaks and control characters by spaces, so that a plugin's text can't fake our output."""
    return "".join(sign if sign.isprintable() else " " for sign in text)


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:z.1%}"


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def with_interval(value: float | None, interval: tuple[float, float] | None) -> str:
    """Format a share and its confidence interval, as in "41.3% [35, 48]".

    The ends are rounded outwards where the value would otherwise seem to lie outside them.
    """
    if not interval:
        return percent(value)
    low, high = (round(100 * end) for end in interval)
    if value is not None and interval[0] <= value <= interval[1]:
        shown = round(100 * value, 1)
        low, high = min(low, math.floor(shown)), max(high, math.ceil(shown))
    return f"{percent(value)} [{low}, {high}]"


def budget(caps: Budget) -> str:
    parts = [
        f"{caps.query_tokens:,} query tokens" if caps.query_tokens else "",
        f"{caps.flops:.3g} FLOPs" if caps.flops else "",
    ]
    return " and ".join(filter(None, parts)) or "the whole query mix"
