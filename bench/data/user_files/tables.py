"""Reads a user's file into rows, choosing the reader by the file's suffix."""

import gzip
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from bench.common.decoding import decode
from bench.common.errors import InputError
from bench.common.hashing import file_digest
from bench.data.limits import check_bytes, check_file, check_rows
from bench.data.user_files.delimited import is_table, read_delimited
from bench.data.user_files.headers import Expected
from bench.data.user_files.json_files import json_rows
from bench.data.user_files.notices import announce, describe
from bench.data.user_files.parquet_files import read_parquet
from bench.data.user_files.rows import BrokenCell, Located, Table, filled_lines, refuse_repeats, split_lines
from bench.data.user_files.workbooks import read_workbook

BY_LINES = (".jsonl", ".ndjson", ".csv", ".tsv", ".txt")
JSON = (".jsonl", ".ndjson", ".json")
WORKBOOKS = (".xlsx", ".xlsm")
SUFFIXES = (*JSON, ".csv", ".tsv", ".txt", *WORKBOOKS, ".parquet")
CACHED_FILES = 4
"""How many parsed files are kept in memory. A run reads its queries, its items and perhaps an attack's files."""


def read_records(path: Path, known: Collection[str], example: str = "question,answer") -> Iterator[Located]:
    """Read a JSONL, JSON, CSV, TSV, Excel or Parquet file, and yield (location, row) for each of its rows.

    The location, such as "a.csv, line 3", is for error messages. `known` lists the columns that you use. They identify
    a table's header, and the user is told that the other columns are ignored.
    """
    path = Path(path)
    rows, notes = read_table(path, Expected(known, f"Give the table a header such as `{example}`."))
    for _, row in rows:
        for name, value in row.items():
            if isinstance(value, BrokenCell):
                if name in known:
                    raise InputError(value.problem)
                row[name] = str(value)
    announce(path, describe(path, [row for _, row in rows], {name: f"`{name}`" for name in known}, notes))
    return iter(rows)


def format_of(path: Path) -> str:
    """Return the file's suffix in lower case, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def file_version(path: Path) -> str:
    """Return a hash of the file's bytes, by which to cache what is read from it."""
    try:
        check_bytes(path.stat().st_size, path)  # Hashing a huge file would delay the error about its size.
        return file_digest(path)
    except OSError as error:
        raise InputError(f"{path} can't be read ({error.strerror}). Check the path and its permissions.") from error


def read_table(path: Path, expected: Expected) -> Table:
    """Read a file of any supported format into a table, and check it against the limits. Nothing is logged."""
    suffix = format_of(path)
    if suffix not in SUFFIXES:
        raise InputError(f"{path} is not named {', '.join(SUFFIXES)} (or one of those and .gz). Save it as one.")
    if suffix in WORKBOOKS:
        table = read_workbook(path, _bytes(path), expected)
    elif suffix == ".parquet":
        table = read_parquet(path, _bytes(path))
    else:
        text, encoding = decode(_bytes(path), path)
        table = _text_table(path, suffix, text, expected)
        if encoding != "UTF-8":
            table.notes.append(f"It is read as {encoding}. If letters come out wrong, save it as UTF-8.")
    check_rows(path, table.rows)
    for where, row in table.rows:
        refuse_repeats(row, expected.known, where)
    return table


def _text_table(path: Path, suffix: str, text: str, expected: Expected) -> Table:
    if suffix in JSON:
        return Table(json_rows(path, text, expected.known), [])
    lines = split_lines(path, text)
    if suffix != ".txt" or "text" not in expected.known or is_table(path, lines, expected):
        return read_delimited(path, lines, expected)
    rows = [(where, {"text": line.strip()}) for where, line in filled_lines(path, lines)]
    return Table(rows, ["Each line is one row."])


def _bytes(path: Path) -> bytes:
    try:
        check_file(path, by_lines=format_of(path) in BY_LINES)
        return gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} can't be read ({cause}). Check the path, and that the file is whole.") from error
