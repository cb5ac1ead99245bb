"""Small pieces of Markdown."""

from collections.abc import Iterable, Sequence
from typing import Any

from bench.runner.specs import format_value


def bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def code(value: Any) -> str:
    return "" if value is None or value == [] else f"`{format_value(value)}`"


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [headers, ["---"] * len(headers), *rows])
