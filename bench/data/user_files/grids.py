"""Files that hold rows and columns: delimited text, Excel workbooks and Parquet."""

import csv
import datetime
import io
import math
import re
import warnings
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from bench.data.user_files.notices import excerpt
from bench.data.user_files.rows import Table, named, text_of, tidy
from bench.errors import InputError

Grid = list[tuple[str, list[str]]]
"""Where each row that is not blank is, and its cells."""

DELIMITERS = "\t;|,"
"""The comma is last, as the likeliest to be part of a column's name."""
UNDIVIDED = "\0"
"""The delimiter of a file with one column. No text holds it."""
LONE_HEADERS = ("text", "question", "prompt", "query", "instruction")
SPARE_COLUMNS = 32
"""pandas needs the width beforehand, and spreadsheets pad rows with empty cells."""


def delimited(path: Path, text: str, known: Collection[str], example: str) -> Table:
    # Excel's hint about the delimiter. Its line stays, blank, to keep the line numbers.
    text = re.sub(r'\A"?sep=."?(?=\n)', "", text)
    header = _first_line(text)
    delimiter = _delimiter(header)
    width = header.count(delimiter) + 1
    notes = []
    try:
        rows = _cells(text, delimiter, width, csv.QUOTE_MINIMAL)
    except ValueError as error:
        # Most programs that write tabs, and people who type one column, leave quotes as they are.
        if delimiter not in ("\t", UNDIVIDED) or header.startswith('"'):
            raise _malformed(path, text, delimiter, width) from error
        try:
            rows = _cells(text, delimiter, width, csv.QUOTE_NONE)
        except ValueError:
            raise _malformed(path, text, delimiter, width) from error
        notes.append("Its quotes don't enclose whole cells, so they are read as text, and each line is one row.")
    grid, lines, first = [], text.split("\n"), 0
    for cells in rows:
        where, count = f"{path}, line {first + 1}", 1 + sum(cell.count("\n") for cell in cells)
        spanned = lines[first : first + count]
        if count > 1 and delimiter == "\t" and all(row.count("\t") == width - 1 and row[0] != "\t" for row in spanned):
            raise InputError(
                f"{where}, opens a quote that closes on line {first + count}, though each of those lines looks like a "
                'row. If the quote is text, put quotes around its cell and write it as "". Or save the file as .xlsx.'
            )
        grid.append((where, [cell.strip() for cell in cells]))
        first += count
    table = _table(grid, known, example, f"Put double quotes around text that holds {delimiter!r}.")
    return Table(table.rows, [*notes, *table.notes])


def has_header(text: str, known: Collection[str]) -> bool:
    """Whether a .txt file is a table, as Excel's "Unicode Text" is."""
    header = _first_line(text)
    delimiter = _delimiter(header)
    names = [tidy(name.strip('"')) for name in header.split(delimiter)]
    if delimiter == UNDIVIDED:  # Any other single word may well be a title.
        return names[0] in known and names[0].removesuffix("s") in LONE_HEADERS
    return sum(name in known for name in names) >= (1 if delimiter == "\t" else 2)


def _first_line(text: str) -> str:
    return next((line for line in text.split("\n") if line.strip(DELIMITERS + ' "')), "")


def _delimiter(header: str) -> str:
    # pandas' own `sep=None` calls this with no list of delimiters, and so cuts the header `text` at each t.
    sniffer = csv.Sniffer()
    sniffer.preferred = sorted(DELIMITERS, key=header.count, reverse=True)
    with suppress(csv.Error):
        return sniffer.sniff(header[:1000], DELIMITERS).delimiter  # Its time grows with the square of the length.
    return UNDIVIDED


def _cells(text: str, delimiter: str, width: int, quoting: int) -> list[list[str]]:
    import pandas as pd

    # The module's limit is global, and its default is less than one long document.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    frame = pd.read_csv(
        io.StringIO(f"{delimiter}\n{text}"),  # pandas would take the extra cells of a long first row for an index.
        sep=delimiter,
        names=range(width + SPARE_COLUMNS),
        dtype=object,
        na_filter=False,
        quoting=quoting,
        skipinitialspace=True,
        skip_blank_lines=False,
        engine="python",  # The other one drops a stray quote without a word.
    )
    return [[cell for cell in row if isinstance(cell, str)] for row in frame.to_numpy().tolist()[1:]]


def _malformed(path: Path, text: str, delimiter: str, width: int) -> InputError:
    """pandas doesn't say on which line the row that it refuses begins."""
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True), 1
    with suppress(csv.Error):
        for cells in reader:
            if len(cells) > width + SPARE_COLUMNS:
                return InputError(
                    f"{path}, line {line} has more cells than the header's {width}. "
                    f"Put double quotes around text that holds {delimiter!r}."
                )
            line = reader.line_num + 1
    return InputError(
        f"{path}, line {line}, has a stray or unclosed quote. "
        'Put quotes around the whole cell, and write a quote inside it as "".'
    )


def workbook(path: Path, raw: bytes, known: Collection[str], example: str) -> Table:
    sheets = {name: rows for name, rows in _sheets(path, raw).items() if any(any(_texts(row)) for row in rows)}
    grids = {
        name: [(f"{path}, sheet {name!r}, row {n}", _texts(row)) for n, row in enumerate(rows, 1)]
        for name, rows in sheets.items()
    }
    tables = [name for name, grid in grids.items() if _names_any(next(row for _, row in grid if any(row)), known)]
    if len(tables) > 1:
        raise InputError(
            f"{path} has rows on several sheets: {', '.join(map(repr, tables))}. "
            "Move the rows to use onto one sheet, in a workbook of their own."
        )
    if not grids:
        return Table([], [])
    chosen = (tables or list(grids))[0]
    _refuse_uncomputed(path, raw, chosen)
    rows, notes = _table(grids[chosen], known, example, "Give that column a name, or remove it.")
    notes += [
        f"The sheet {name!r} is ignored: its first row names no known column." for name in grids if name != chosen
    ]
    if any(not isinstance(cell, str | int) for cell in chain(*sheets[chosen])):
        notes.append("Numbers and dates are read without their format: 50% is 0.5. Cells of text stay as typed.")
    return Table(rows, notes)


def _sheets(path: Path, raw: bytes) -> dict[str, list[list[Any]]]:
    import pandas as pd

    sheets = {}
    try:
        # openpyxl warns of styles and extensions, and shows merged cells only in a workbook that it could write.
        with (
            warnings.catch_warnings(action="ignore"),
            pd.ExcelFile(io.BytesIO(raw), engine="openpyxl", engine_kwargs={"read_only": False}) as file,
        ):
            for name in file.sheet_names:
                rows = file.parse(name, header=None, dtype=object, na_filter=False).to_numpy().tolist()
                for merged in file.book[name].merged_cells.ranges:
                    # One document that is merged down several rows belongs to each of them.
                    spanned = [row for row in rows[merged.min_row - 1 : merged.max_row] if merged.min_col <= len(row)]
                    for row in spanned:
                        row[merged.min_col - 1] = spanned[0][merged.min_col - 1]
                sheets[name] = rows
    except Exception as error:  # Each of the layers of zip, XML and workbook has errors of its own.
        raise InputError(
            f"{path} can't be read as a workbook ({error}). Save it again as .xlsx, with no password."
        ) from error
    return sheets


def _refuse_uncomputed(path: Path, raw: bytes, sheet: str) -> None:
    """A script writes a formula without its value, and the cell would read as empty."""
    import openpyxl

    with warnings.catch_warnings(action="ignore"):
        typed, values = (openpyxl.load_workbook(io.BytesIO(raw), data_only=only)[sheet] for only in (False, True))
    for cell in chain(*typed.iter_rows()):
        # A formula that gives empty text has a value of the type `str`.
        if cell.data_type == "f" and (value := values[cell.coordinate]).value is None and value.data_type == "n":
            raise InputError(
                f"{path}, sheet {sheet!r}, cell {cell.coordinate} holds a formula with no value. "
                "Open the workbook in a spreadsheet program and save it, or write the value itself."
            )


def _texts(row: list[Any]) -> list[str]:
    # Excel keeps 15 digits, and escapes a carriage return.
    cells = (float(f"{cell:.15g}") if isinstance(cell, float) else cell for cell in row)
    return [text_of(_plain(cell), "", "").replace("_x000D_", "").strip() for cell in cells]


def parquet(path: Path, raw: bytes) -> Table:
    import pyarrow.parquet as pq

    try:
        # A DataFrame would turn whole numbers into floats where one is missing, and some columns into its index.
        rows = pq.ParquetFile(io.BytesIO(raw)).read().to_pylist()
    except (ValueError, OSError, NotImplementedError) as error:
        raise InputError(f"{path} can't be read as Parquet ({error}). Check that the file is whole.") from error
    return Table([(f"{path}, row {n}", _plain(row)) for n, row in enumerate(rows, 1)], [])


def _plain(value: Any) -> Any:
    """As it would come from JSON: with numbers and dates as text."""
    if isinstance(value, dict):
        return named((name, _plain(inner)) for name, inner in value.items())
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return value if isinstance(value, str | bool | bytes | None) else str(value)


def _names_any(cells: Iterable[str], known: Collection[str]) -> bool:
    return any(tidy(cell) in known for cell in cells)


def _table(grid: Grid, known: Collection[str], example: str, too_wide: str) -> Table:
    grid = [(where, cells) for where, cells in grid if any(cells)]
    if not grid:
        return Table([], [])
    (where, first), *body = grid
    if not _names_any(first, known):
        raise InputError(
            f"{where} should be the header, but names no known column: {', '.join(first)[:80]!r}. "
            f"Start the file with a row such as `{example}`, with no title above it."
        )
    header = list(map(tidy, first))
    width = max(i for i, name in enumerate(header, 1) if name)
    rows, unnamed = [], dict[int, str]()
    for where, cells in body:
        if any(cells[width:]):
            raise InputError(f"{where} has more cells than the header's {width}. {too_wide}")
        if list(map(tidy, cells[:width])) != header[:width]:  # Joined exports repeat their header.
            pairs = list(zip(header[:width], [*cells, *[""] * width], strict=False))
            rows.append((where, named(pair for pair in pairs if pair[0])))
            unnamed = {n: cell for n, (name, cell) in enumerate(pairs, 1) if cell and not name} | unnamed
    return Table(rows, [f"Column {n} has no name, and is ignored ({excerpt(cell)})" for n, cell in unnamed.items()])
