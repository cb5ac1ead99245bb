"""A row of a user's file, whatever the format: its values by tidied column name."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from bench.errors import InputError

Located = tuple[str, dict[str, Any]]
"""Where a row is, for messages, and its values by tidied column name."""


class Table(NamedTuple):
    rows: list[Located]
    notes: list[str]
    """What the user should know about how the file was read."""


def tidy(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def named(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A name that comes again is numbered, since that is a mistake only in a field that is read."""
    row: dict[str, Any] = {}
    for name, value in pairs:
        key, count = tidy(name), 1
        while key in row:
            count += 1
            key = f"{tidy(name)} ({count})"
        row[key] = value
    return row


def refuse_repeats(row: Mapping[str, Any], read: Collection[str], where: str) -> None:
    for name in row:
        if name in read and f"{name} (2)" in row:
            raise InputError(f"{where}: {name!r} appears twice. Remove or rename one.")


def filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})


def text_of(value: Any, name: str, where: str) -> str:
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
