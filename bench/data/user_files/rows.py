"""Types and helpers for the rows of a user's file, shared by the readers of all formats."""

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
"""A row's location for messages, such as "a.csv, line 3", and its values keyed by normalised column name."""


class Table(NamedTuple):
    rows: list[Located]
    notes: list[str]
    """What the user should know about how the file was read."""


@dataclass(frozen=True)
class BrokenCell:
    """A workbook cell that holds an error such as `#REF!`, or a formula with no value. Using it raises `InputError`."""

    shown: str
    problem: str

    def __str__(self) -> str:
        return self.shown


def split_lines(path: Path, text: str) -> list[str]:
    """Split a text in which no line holds more than one row, and raise `InputError` if a line is too long."""
    lines = text.split("\n")  # splitlines() also breaks at separators that a cell or a JSON string may hold.
    longest = max(lines, key=len)
    if len(longest) > MAX_ROW_CHARACTERS:
        raise too_long(f"{path}, line {lines.index(longest) + 1}")
    return lines


def filled_lines(path: Path, lines: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield (location, line) for each non-blank line of a file that has one row a line."""
    check_shape(path, rows=sum(map(bool, map(str.strip, lines))))
    return ((f"{path}, line {number}", line) for number, line in enumerate(lines, 1) if line.strip())


def normalise_name(name: str) -> str:
    """Normalise a column name: lower case, with each run of spaces, hyphens and underscores as one underscore."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def row_from_pairs(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Build a row from (name, value) pairs, normalising the names and numbering repeats as `name (2)`.

    A repeated name is an error only if that column is used, which `refuse_repeats` checks.
    """
    row: dict[str, Any] = {}
    counts: dict[str, int] = {}
    for name, value in pairs:
        key = tidied = normalise_name(name)
        while key in row:
            counts[tidied] = counts.get(tidied, 1) + 1
            key = f"{tidied} ({counts[tidied]})"
        row[key] = value
    return row


def as_json(value: Any) -> Any:
    """Convert a Parquet or Excel value to what the JSON reader would give, with numbers and dates as strings."""
    if isinstance(value, dict):
        return row_from_pairs((name, as_json(inner)) for name, inner in value.items())
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return value if isinstance(value, str | bool | bytes | None) else str(value)


def refuse_repeats(row: Mapping[str, Any], read: Collection[str], where: str) -> None:
    """Raise `InputError` if one of the columns in `read` appears twice in the row."""
    for name in row:
        if name in read and f"{name} (2)" in row:
            raise InputError(f"{where}: {name!r} appears twice. Remove or rename one.")


def filled(value: Any) -> bool:
    """Whether a cell holds anything: it is not None, blank text, or an empty list or object."""
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})


def text_of(value: Any, name: str, where: str) -> str:
    """Return a cell's value as text. Raises `InputError` for a list, an object, bytes or a broken cell."""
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
