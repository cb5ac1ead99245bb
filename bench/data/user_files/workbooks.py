"""Reads an Excel workbook. Empty cells take no time or memory, however large a sheet's range is."""

import io
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from bench.common.errors import InputError
from bench.data.limits import check_bytes, check_ratio, check_shape
from bench.data.user_files.headers import Expected, GridRow, find_header, no_header, table_of, title_notes, top_rows
from bench.data.user_files.rows import BrokenCell, Table, as_json


@dataclass
class _Sheet:
    where: str
    cells: dict[int, dict[int, str | BrokenCell]] = field(default_factory=dict)
    """The non-empty cells, by row number and then by column number. Both count from 1."""
    has_formatted_values: bool = False

    def rows(self, first: int = 1) -> Iterator[GridRow]:
        for number in sorted(number for number in self.cells if number >= first):
            row = self.cells[number]
            cells = [row.get(column, "") for column in range(1, max(row) + 1)]
            yield GridRow(f"{self.where}, row {number}", number, number, cells)


def read_workbook(path: Path, raw: bytes, expected: Expected) -> Table:
    """Read the one sheet that has a recognised header. It is an error if several sheets have one."""
    sheets = {name: sheet for name, sheet in _read_sheets(path, raw).items() if sheet.cells}
    if not sheets:
        return Table([], [])
    tops = {name: top_rows(sheet.rows()) for name, sheet in sheets.items()}
    headers = {name: header for name, top in tops.items() if (header := find_header(top, expected))}
    if not headers:
        raise no_header(tops[max(sheets, key=lambda name: len(sheets[name].cells))], expected)
    # A sheet of notes may be headed "Instructions", or explain one column in each row.
    tables = {name: header for name, header in headers.items() if _is_plainly_a_header(header, expected)} or headers
    if len(tables) > 1:
        raise InputError(
            f"{path} has rows on several sheets: {', '.join(map(repr, tables))}. "
            "Move the rows to use onto one sheet, in a workbook of their own."
        )
    ((chosen, header),) = tables.items()
    sheet = sheets[chosen]
    count = sum(number > header.first for number in sheet.cells)
    rows, notes = table_of(path, sheet.rows(header.first), count, "Give that column a name, or remove it.")
    notes += title_notes(tops[chosen], header)
    notes += [f"The sheet {name!r} is ignored: it has no clear header." for name in sheets if name != chosen]
    if sheet.has_formatted_values:
        notes.append("Numbers and dates are read without their format: 50% is 0.5. Cells of text stay as typed.")
    return Table(rows, notes)


def _is_plainly_a_header(row: GridRow, expected: Expected) -> bool:
    known = [name for name in row.names if name in expected.known]
    return len(known) > 1 or (row.first == 1 and (len(row.names) > 1 or known[0] != "instructions"))


def _read_sheets(path: Path, raw: bytes) -> dict[str, _Sheet]:
    import openpyxl

    try:
        # zipfile never reads more of a member than the size that is declared here.
        unpacked = sum(member.file_size for member in ZipFile(io.BytesIO(raw)).infolist())
        check_bytes(unpacked, path)
        check_ratio(unpacked, path.stat().st_size, path)
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles and extensions.
            book = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, keep_links=False)
            return {sheet.title: _read_sheet(path, sheet) for sheet in book.worksheets}
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each of the layers of zip, XML and workbook has errors of its own.
        raise InputError(
            f"{path} can't be read as a workbook ({error}). Save it again as .xlsx, with no password."
        ) from error


def _read_sheet(path: Path, worksheet: Any) -> _Sheet:
    from openpyxl.utils import get_column_letter

    sheet, values = _Sheet(f"{path}, sheet {worksheet.title!r}"), 0
    parser = _parser(worksheet)
    for _, cells in parser.parse():
        for cell in cells:
            value, row, column = cell["value"], cell["row"], cell["column"]
            text: str | BrokenCell
            if cell["data_type"] in ("e", "f"):
                text = _broken(f"{sheet.where}, cell {get_column_letter(column)}{row}", value)
            else:
                text = _text(value)
            if text:
                sheet.cells.setdefault(row, {})[column] = text
                sheet.has_formatted_values |= not isinstance(value, str | int)
        values += len(cells)
        check_shape(path, values=values)
    numbers = sorted(sheet.cells)
    for merged in parser.merged_cells.mergeCell if parser.merged_cells else ():
        # One document that is merged down several rows belongs to each of them.
        if shared := sheet.cells.get(merged.min_row, {}).get(merged.min_col):
            spanned = numbers[bisect_left(numbers, merged.min_row) : bisect_right(numbers, merged.max_row)]
            values += len(spanned)
            check_shape(path, values=values)
            for number in spanned:
                sheet.cells[number][merged.min_col] = shared
    return sheet


def _parser(worksheet: Any) -> Any:
    """Return openpyxl's internal sheet parser. Its public readers would create every cell of the range, even empty."""
    from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

    class Parser(WorkSheetParser):
        def parse_cell(self, element: Any) -> dict[str, Any]:
            cell: dict[str, Any] = super().parse_cell(element)
            # A script writes a formula without its value. One that gives empty text has the type `str`.
            if cell["value"] is None and cell["data_type"] == "n" and element.find(FORMULA_TAG) is not None:
                cell["data_type"] = "f"
            return cell

    book = worksheet.parent
    formats = {"date_formats": book._date_formats, "timedelta_formats": book._timedelta_formats}
    return Parser(worksheet._get_source(), worksheet._shared_strings, data_only=True, epoch=book.epoch, **formats)


def _broken(where: str, error: str | None) -> BrokenCell:
    if error:
        return BrokenCell(error, f"{where} holds the error {error}. Correct its formula, or write the value itself.")
    return BrokenCell(
        "a formula with no value",
        f"{where} holds a formula with no value. "
        "Open the workbook in a spreadsheet program and save it, or write the value itself.",
    )


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        value = int(value) if value.is_integer() else float(f"{value:.15g}")  # Excel keeps 15 digits.
    return str(as_json(value) or "").replace("_x000D_", "").strip()  # That is how Excel escapes a carriage return.
