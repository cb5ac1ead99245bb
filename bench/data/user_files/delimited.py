"""Reads a CSV or TSV file, or a .txt file that holds a table."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from bench.common.errors import InputError
from bench.data.limits import MAX_ROW_CHARACTERS, check_shape
from bench.data.user_files.headers import Expected, GridRow, find_header, no_header, table_of, title_notes, top_rows
from bench.data.user_files.rows import Table

DELIMITERS = "\t;|,"
"""The supported delimiters. The comma is last, because it is the likeliest to be part of a column's name."""
NO_DELIMITER = "\0"
"""The delimiter used for a file with one column. It never occurs in text, so no line is split."""
_DELIMITER_HINT = re.compile(r'"?sep=."?')
"""Matches the first line `sep=;`, by which a file tells Excel its delimiter."""


def read_delimited(path: Path, lines: Sequence[str], expected: Expected) -> Table:
    """Parse the lines into a table, finding the header and the delimiter, and skipping any title above the header."""
    top = top_rows(_guessed_rows(path, lines))
    if not top:
        return Table([], [])
    header = find_header(top, expected)
    if header is None:
        raise no_header(top, expected)
    start, notes = header.first - 1, title_notes(top, header)
    delimiter, quoted = _delimiter(lines[start]), True
    try:
        count = _count_rows(path, lines, start, delimiter, quoted)
    except csv.Error as error:
        # Most programs that write tabs, and people who type one column, leave quotes as they are.
        if delimiter not in ("\t", NO_DELIMITER) or lines[start].startswith('"'):
            raise InputError(f'{error} Put quotes around the whole cell, and write a quote inside it as "".') from error
        quoted = False
        count = _count_rows(path, lines, start, delimiter, quoted)
        notes.append("Its quotes don't enclose whole cells, so they are read as text, and each line is one row.")
    rows = _rows(path, lines, start, delimiter, quoted)
    if delimiter == "\t":
        rows = _checked_for_merged_rows(rows, lines, tabs=lines[start].count("\t"))
    table = table_of(path, rows, count, f"Put double quotes around text that holds {delimiter!r}.")
    return Table(table.rows, [*notes, *table.notes])


def is_table(path: Path, lines: Sequence[str], expected: Expected) -> bool:
    """Whether a .txt file is a table with a header, such as Excel's "Unicode Text", and not one text a line."""
    top = top_rows(_guessed_rows(path, lines))
    header = find_header(top, expected)
    if header is None:
        return False
    if "\t" in lines[header.first - 1]:
        return True
    if len(header.cells) == 1:
        return header.names[0] in expected.own or (header is top[0] and expected.may_stand_alone(header.names[0]))
    known = sum(name in expected.known for name in header.names)
    return known > 1 and (header is top[0] or 2 * known > len(header.names))


def _guessed_rows(path: Path, lines: Sequence[str]) -> Iterator[GridRow]:
    """Yield the file's rows, guessing the delimiter of each separately, because a title may not use the table's."""
    end = int(bool(_DELIMITER_HINT.fullmatch(lines[0])))
    for start, line in enumerate(lines):
        if start >= end and line.strip(DELIMITERS + ' "'):
            try:
                row = next(_rows(path, lines, start, _delimiter(line), quoted=True), None)
            except csv.Error:
                row = next(_rows(path, lines, start, _delimiter(line), quoted=False), None)
            if row is None:
                return
            end = row.last
            yield row


def _delimiter(line: str) -> str:
    # Given no list of delimiters, the sniffer would cut the header `text` at each t.
    sniffer = csv.Sniffer()
    sniffer.preferred = sorted(DELIMITERS, key=line.count, reverse=True)
    with suppress(csv.Error):
        return sniffer.sniff(line[:1000], DELIMITERS).delimiter  # Its time grows with the square of the length.
    return NO_DELIMITER


def _rows(path: Path, lines: Sequence[str], start: int, delimiter: str, quoted: bool) -> Iterator[GridRow]:
    """Yield the rows from line index `start` on. Raises `csv.Error`, with the line number, for a stray quote."""
    # The module's limit is global, and its default is less than one long document.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(
        (f"{line}\n" for line in islice(lines, start, None)),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    first = start + 1
    try:
        for cells in reader:
            last = start + reader.line_num
            while cells and not cells[-1].strip():  # Spreadsheets pad rows with empty cells.
                cells.pop()
            if cells:
                yield GridRow(f"{path}, line {first}", first, last, [cell.strip() for cell in cells])
            first = last + 1
    except csv.Error as error:
        too_long = f", or a cell over the limit of {MAX_ROW_CHARACTERS:,} characters" * ("limit" in str(error))
        raise csv.Error(f"{path}, line {first}, has a stray or unclosed quote{too_long}.") from error


def _count_rows(path: Path, lines: Sequence[str], start: int, delimiter: str, quoted: bool) -> int:
    """Count the rows under the header without keeping them, so that checking the row limit takes little memory."""
    count = 0
    for count, _ in enumerate(_rows(path, lines, start, delimiter, quoted)):
        if count % 10_000 == 0:
            check_shape(path, rows=count)
    return count


def _checked_for_merged_rows(rows: Iterator[GridRow], lines: Sequence[str], tabs: int) -> Iterator[GridRow]:
    """Yield the rows, but raise `InputError` if a quoted cell spans several lines that each look like a row."""
    for row in rows:
        spanned = lines[row.first - 1 : row.last]
        if len(spanned) > 1 and all(line.count("\t") == tabs and line[0] != "\t" for line in spanned):
            raise InputError(
                f"{row.where}, opens a quote that closes on line {row.last}, though each of those lines looks like a "
                'row. If the quote is text, put quotes around its cell and write it as "". Or save the file as .xlsx.'
            )
        yield row
