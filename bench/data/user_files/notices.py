"""Tells the user how each of their files was read."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from bench.data.user_files.rows import filled

log = logging.getLogger(__name__)

EXCERPT = 40
_said: set[tuple[Path, str]] = set()
_joined = ContextVar("joined", default=False)


def forget() -> None:
    """Between two runs in one process, so that each says it."""
    if not _joined.get():
        _said.clear()


@contextmanager
def as_one_run() -> Iterator[None]:
    token = _joined.set(True)
    try:
        yield
    finally:
        _joined.reset(token)
        forget()


def announce(path: Path, notice: str) -> None:
    if (key := (path.resolve(), notice)) not in _said:
        _said.add(key)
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
