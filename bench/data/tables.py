"""The records of a JSONL, JSON, CSV or TSV file, each with its place in the file."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from bench.errors import InputError

Located = tuple[str, dict[str, Any]]
"""Where a record is, for messages, and its values by tidied column name."""

DELIMITERS = ",;\t|"


def read_records(path: Path, known: Collection[str], example: str = "question,answer") -> Iterator[Located]:
    """`known` are the column names that mark a CSV file's header, and so its delimiter."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _json_records(path, _text(path))
    if suffix in (".csv", ".tsv"):
        return _csv_records(path, _text(path), known, example)
    raise InputError(f"{path} is not named .jsonl, .json, .csv or .tsv (or one of those and .gz). Save it as one.")


def _text(path: Path) -> str:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text: str = file.read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(
            f'{path}, line {line}, is not UTF-8. Save the file as UTF-8 ("CSV UTF-8" in Excel).'
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} can't be read ({cause}). Check the path, and that the file is whole.") from error
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, as UTF-16 and binary files do. Save it as UTF-8 text.")
    return text


def _tidy(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def _named(pairs: Iterable[tuple[str, Any]], where: str) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for name, value in pairs:
        if _tidy(name) in record:
            raise InputError(f"{where}: {name!r} appears twice. Remove or rename one.")
        record[_tidy(name)] = value
    return record


def parse_json(text: str, where: str) -> Any:
    """Numbers stay as they were spelled, so that the answer 1.50 doesn't become 1.5."""
    try:
        return json.loads(
            text,
            object_pairs_hook=lambda pairs: _named(pairs, where),
            parse_int=str,
            parse_float=str,
            parse_constant=lambda _: None,
        )
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if error.lineno > 1 else f"column {error.colno}"
        raise InputError(
            f"{where} is not valid JSON ({error.msg}: {place}). Write one object a line, or one list of objects."
        ) from error
    except RecursionError as error:
        raise InputError(f"{where} is nested too deeply. Write one flat object a line.") from error


def _json_records(path: Path, text: str) -> Iterator[Located]:
    values: Iterable[tuple[str, Any]]
    if text.lstrip().startswith("["):
        values = ((f"{path}, item {n}", value) for n, value in enumerate(parse_json(text, str(path)), 1))
    else:
        # Not splitlines(), which also breaks at separators that JSON allows inside a string.
        lines = ((f"{path}, line {n}", line) for n, line in enumerate(text.split("\n"), 1) if line.strip())
        values = ((where, parse_json(line, where)) for where, line in lines)
    for where, value in values:
        if not isinstance(value, dict):
            raise InputError(f'{where} is not an object. Write it like {{"question": "...", "answer": "..."}}.')
        yield where, value


def _csv_records(path: Path, text: str, known: Collection[str], example: str) -> Iterator[Located]:
    # The module's limit is global, and its default is less than one long document.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    # Excel's hint about the delimiter. Its line stays, blank, to keep the line numbers.
    text = re.sub(r'\A"?sep=."?(?=\n)', "", text)
    first = next((line for line in text.split("\n") if line.strip(DELIMITERS + ' "')), "")

    def fit(delimiter: str) -> tuple[int, int]:
        names = next(csv.reader([first], delimiter=delimiter, skipinitialspace=True))
        return sum(_tidy(name) in known for name in names), len(names)

    delimiter = max(DELIMITERS, key=fit)
    header: list[str] = []
    for where, cells in _csv_rows(path, text, delimiter):
        if not header:
            header = [_tidy(cell) for cell in cells]
            if not any(name in known for name in header):
                raise InputError(
                    f"{where} should be the header, but names no known column: {first[:80]!r}. "
                    f"Start the file with a row such as `{example}`, with no title above it."
                )
            _named(((name, None) for name in header if name), where)
            width = max(i for i, name in enumerate(header, 1) if name)
        elif any(cells[width:]):
            raise InputError(
                f"{where} has more cells than the header's {width}. "
                f"Put double quotes around text that holds {delimiter!r}."
            )
        elif [_tidy(cell) for cell in cells[:width]] != header[:width]:  # Joined exports repeat their header.
            cells += [""] * (width - len(cells))
            yield where, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _csv_rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield f"{path}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}, has a stray or unclosed quote ({error}). "
            'Put quotes around the whole cell, and write a quote inside it as "".'
        ) from error
