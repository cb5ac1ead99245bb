"""Tells the user how each of their files was read."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from bench.data.user_files.rows import filled

log = logging.getLogger(__name__)

EXCERPT = 40


def announce(path: Path, notice: str) -> None:
    """Log a notice about a file, unless this process has already logged the same one."""
    _log_once(path.resolve(), notice)


@cache
def _log_once(path: Path, notice: str) -> None:
    log.warning("%s", notice)  # A lower level would not be shown if the caller has set up no logging.


def describe(path: Path, rows: Sequence[Mapping[str, Any]], roles: Mapping[str, str], notes: Iterable[str]) -> str:
    """Write the notice for a file: each column with its role and its first value, so that a misread column shows."""
    examples: dict[str, Any] = {}
    for row in rows:
        for name, value in row.items():
            if not filled(examples.get(name)):
                examples[name] = value
    lines = [f"Read {len(rows):,} {'row' if len(rows) == 1 else 'rows'} of {path.name}:"]
    for name in sorted(examples, key=lambda name: name not in roles):
        role = f"read as {roles[name]}" if name in roles else "ignored"
        lines.append(f"{name!r} is {role} ({excerpt(examples[name])})")
    return "\n  ".join([*lines, *notes])


def excerpt(value: Any) -> str:
    """Quote the start of a value on one line, with control characters escaped."""
    text = str(value) if filled(value) else ""
    return repr(text if len(text) <= EXCERPT else f"{text[:EXCERPT]}...") if text else "empty"
