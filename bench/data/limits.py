"""Limits on the size and nesting of users' data files. docs/data-and-tasks.md states them."""

import gzip
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from bench.common.errors import InputError

MAX_BYTES = 1_000_000_000
"""The most bytes that a file may have. It also limits the decompressed file, and the total text in its rows."""
MAX_DATASET_BYTES = 10 * MAX_BYTES
"""The most bytes that a dataset in the data folder may have once decompressed."""
MAX_RATIO, ANY_RATIO_BYTES = 200, 16_000_000
"""A compressed file may unpack to this many times its size, or to this many bytes if that is more."""
MAX_ROWS = 2_000_000
MAX_COLUMNS = 2_000
MAX_VALUES = 20_000_000
"""The most cells and list items that a file may hold in all. It also limits the number of lines."""
MAX_ROW_CHARACTERS = 10_000_000
MAX_DEPTH = 50
MAX_PRINTED_CHARACTERS = 1_000_000
"""The longest cell that is parsed as a Python literal. That parser needs hundreds of bytes for each character."""

_CHUNK_BYTES = 1 << 20
_MAX_BYTES_PER_CHARACTER = 6
"""The length of a character that JSON writes as a Unicode escape."""


def check_bytes(count: int, path: Path, limit: int = MAX_BYTES) -> None:
    if count > limit:
        raise InputError(f"{path} is over the limit of {limit / 1e9:g} GB, unpacked. Use a sample of its rows.")


def check_ratio(unpacked: int, packed: int, path: Path) -> None:
    """Raise `InputError` if a compressed file expands by more than `MAX_RATIO` allows."""
    if unpacked > max(MAX_RATIO * packed, ANY_RATIO_BYTES):
        raise InputError(
            f"{path} unpacks to over {MAX_RATIO} times its size, which is the limit. "
            "Check that it is the right file, and save its rows without compression."
        )


def check_shape(path: Path, rows: int = 0, columns: int = 0, values: int = 0) -> None:
    """Raise `InputError` if a file has too many rows, columns or values."""
    for count, limit, things in (
        (rows, MAX_ROWS, "rows"),
        (columns, MAX_COLUMNS, "columns"),
        (values, MAX_VALUES, "values or lines"),
    ):
        if count > limit:
            raise InputError(
                f"{path} has more than the limit of {limit:,} {things}. "
                "Use a sample of its rows, with only the columns that are needed."
            )


def too_long(where: str) -> InputError:
    return InputError(f"{where} is over the limit of {MAX_ROW_CHARACTERS:,} characters a row. Split or shorten it.")


def too_deep(where: str) -> InputError:
    return InputError(f"{where} is nested deeper than the limit of {MAX_DEPTH} levels. Flatten its lists and objects.")


def check_file(path: Path, by_lines: bool, limit: int = MAX_BYTES) -> None:
    """Raise `InputError` if a file is too large, gzipped or not, without holding it in memory.

    `by_lines` says that it is text in which no line holds more than one row.
    """
    packed = path.stat().st_size
    check_bytes(packed, path, limit)
    size = lines = line_bytes = 0
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        for chunk in iter(partial(file.read, _CHUNK_BYTES), b""):
            size += len(chunk)
            check_bytes(size, path, limit)
            check_ratio(size, packed, path)
            if by_lines:
                breaks = chunk.count(b"\n") or chunk.count(b"\r")
                lines, line_bytes = lines + breaks, 0 if breaks else line_bytes + len(chunk)
                check_shape(path, values=lines)
                if line_bytes > _MAX_BYTES_PER_CHARACTER * MAX_ROW_CHARACTERS:
                    raise too_long(f"{path}, line {lines + 1}")


def measure_row(row: dict[str, Any], where: str) -> tuple[int, int]:
    """Count a row's values and characters, and raise `InputError` if it is too long or too deeply nested."""
    values = characters = 0
    level: list[Any] = list(row.values())
    for _ in range(MAX_DEPTH):
        values += len(level)
        inner: list[Any] = []
        for value in level:
            if isinstance(value, str | bytes):
                characters += len(value)
            elif isinstance(value, list | dict):
                inner += value.values() if isinstance(value, dict) else value
        if characters > MAX_ROW_CHARACTERS:
            raise too_long(where)
        if not inner:
            return values, characters
        level = inner
    raise too_deep(where)


def check_rows(path: Path, rows: Iterable[tuple[str, dict[str, Any]]]) -> None:
    """Raise `InputError` if the parsed rows exceed a limit. Rows that share a text can far outgrow their file."""
    all_values = all_characters = 0
    for count, (where, row) in enumerate(rows, 1):
        values, characters = measure_row(row, where)
        all_values, all_characters = all_values + values, all_characters + characters
        check_shape(path, count, len(row), all_values)
        check_bytes(all_characters, path)
