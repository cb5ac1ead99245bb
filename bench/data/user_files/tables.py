"""The rows of a user's file, each with its place in the file."""

import gzip
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from bench.data.user_files import grids
from bench.data.user_files.json_files import json_rows
from bench.data.user_files.notices import announce, describe
from bench.data.user_files.rows import Located, Table, refuse_repeats
from bench.decoding import decode
from bench.errors import InputError

JSON = (".jsonl", ".ndjson", ".json")
WORKBOOKS = (".xlsx", ".xlsm")
SUFFIXES = (*JSON, ".csv", ".tsv", ".txt", *WORKBOOKS, ".parquet")


def read_records(path: Path, known: Collection[str], example: str = "question,answer") -> Iterator[Located]:
    """The rows of a JSONL, JSON, CSV, TSV, Excel or Parquet file, each with its place, for messages.

    `known` are the columns that you read. They mark a table's header, and the user is told that the rest are ignored.
    """
    path = Path(path)
    rows, notes = read_table(path, known, example)
    announce(path, describe(path, [row for _, row in rows], {name: f"`{name}`" for name in known}, notes))
    return iter(rows)


def read_table(path: Path, known: Collection[str], example: str = "question,answer") -> Table:
    """As `read_records`, for a caller that tells the user what it made of the columns."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in SUFFIXES:
        raise InputError(f"{path} is not named {', '.join(SUFFIXES)} (or one of those and .gz). Save it as one.")
    raw = _bytes(path)
    if suffix in WORKBOOKS:
        table = grids.workbook(path, raw, known, example)
    elif suffix == ".parquet":
        table = grids.parquet(path, raw)
    else:
        text, encoding = decode(raw, path)
        table = _text_table(path, suffix, text, known, example)
        if encoding != "UTF-8":
            table.notes.append(f"It is read as {encoding}. If letters come out wrong, save it as UTF-8.")
    for where, row in table.rows:
        refuse_repeats(row, known, where)
    return table


def _text_table(path: Path, suffix: str, text: str, known: Collection[str], example: str) -> Table:
    if suffix in JSON:
        return Table(json_rows(path, text, known), [])
    if suffix != ".txt" or "text" not in known or grids.has_header(text, known):
        return grids.delimited(path, text, known, example)
    lines = enumerate(text.split("\n"), 1)
    rows = [(f"{path}, line {n}", {"text": line.strip()}) for n, line in lines if line.strip()]
    return Table(rows, ["Each line is one row."])


def _bytes(path: Path) -> bytes:
    try:
        return gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} can't be read ({cause}). Check the path, and that the file is whole.") from error
