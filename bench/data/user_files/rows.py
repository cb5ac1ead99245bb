"""A row of a user's file, whatever the format: its values by tidied column name."""

import datetime
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from bench.common.errors import InputError
from bench.data.limits import MAX_ROW_CHARACTERS, check_shape, too_long

Located = tuple[str, dict[str, Any]]
"""Where a row is, for messages, and its values by tidied column name."""


class Table(NamedTuple):
    rows: list[Located]
    notes: list[str]
    """What the user should know about how the file was read."""


@dataclass(frozen=True)
class BrokenCell:
    """A workbook's cell with an error such as `#REF!`, or a formula with no value. It is refused only if it is read."""

    shown: str
    problem: str

    def __str__(self) -> str:
        return self.shown


def split_lines(path: Path, text: str) -> list[str]:
    """Split a text in which no line holds more than one row, and refuse a line that is too long."""
    lines = text.split("\n")  # splitlines() also breaks at separators that a cell or a JSON string may hold.
    longest = max(lines, key=len)
    if len(longest) > MAX_ROW_CHARACTERS:
        raise too_long(f"{path}, line {lines.index(longest) + 1}")
    return lines


def filled_lines(path: Path, lines: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, with its place, in a file that has one row a line."""
    check_shape(path, rows=sum(map(bool, map(str.strip, lines))))
    return ((f"{path}, line {number}", line) for number, line in enumerate(lines, 1) if line.strip())


def tidy(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def named(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A name that comes again is numbered, since that is a mistake only in a field that is read."""
    row: dict[str, Any] = {}
    counts: dict[str, int] = {}
    for name, value in pairs:
        key = tidied = tidy(name)
        while key in row:
            counts[tidied] = counts.get(tidied, 1) + 1
            key = f"{tidied} ({counts[tidied]})"
        row[key] = value
    return row


def as_json(value: Any) -> Any:
    """A typed value as it would come from a JSON file: with numbers and dates as text."""
    if isinstance(value, dict):
        return named((name, as_json(inner)) for name, inner in value.items())
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return value if isinstance(value, str | bool | bytes | None) else str(value)


def refuse_repeats(row: Mapping[str, Any], read: Collection[str], where: str) -> None:
    for name in row:
        if name in read and f"{name} (2)" in row:
            raise InputError(f"{where}: {name!r} appears twice. Remove or rename one.")


def filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})


def text_of(value: Any, name: str, where: str) -> str:
    if isinstance(value, BrokenCell):
        raise InputError(value.problem)
    if not isinstance(value, str | bool | None):
        held = "bytes" if isinstance(value, bytes) else "a list or an object"
        raise InputError(f"{where}: {name!r} holds {held}. Give it one text.")
    text = str(value).lower() if isinstance(value, bool) else value or ""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{where}: {name!r} holds half of an escaped character pair. Remove or complete it."
        ) from error
    return text


def required_text(value: Any, name: str, where: str) -> str:
    text = text_of(value, name, where)
    if not text.strip():
        raise InputError(f"{where}: {name!r} is empty. Fill it in, or remove the row.")
    return text
