"""A title, a format or an error in a spreadsheet never changes what its rows say."""

import csv
import re
import time
import zipfile

import openpyxl
import pytest
from openpyxl.styles import Font

import bench
from bench.common.errors import InputError
from bench.data.user_files.reading import read_user_file

HEADER = ["question", "answer"]
PAIRS = [["Two, and two?", "Four"], ["Grass?", "Green"]]
TITLES = {
    "one cell": [["Support tickets"]],
    "as wide as the table": [["Support questions", " March"], []],
    "several lines": [[], ["Acme; Ltd"], ["Exported", "2024-03-01", "by Ann"], [], [], ['12" pipes']],
    "a known name": [["Questions"], []],
    "a known name beside a date": [["Summary", "March 2024"]],
    "groups of columns": [["Input", "Output"]],
    "padded": [["Tickets", ""], ["", ""]],
    "two lines in one cell": [["Tickets\nof March"]],
}


def saved(path, rows, change=lambda sheet: None):
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        change(book.active)
        book.save(path)
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            delimiter = ";" if path.stem == "semicolons" else "," if path.suffix == ".csv" else "\t"
            csv.writer(file, delimiter=delimiter).writerows(rows)
    return path


def pairs(path, columns=None):
    return [[row.sample.prompt, row.sample.answer] for row in read_user_file(path, columns).rows]


@pytest.mark.parametrize("name", ["a.csv", "semicolons.csv", "a.tsv", "a.txt", "a.xlsx"])
@pytest.mark.parametrize("title", TITLES)
def test_a_title_changes_nothing(tmp_path, name, title):
    path = saved(tmp_path / name, [*TITLES[title], HEADER, *PAIRS])
    assert pairs(path) == PAIRS
    assert "ignored as a title" in read_user_file(path).notice


@pytest.mark.parametrize("header", ["question", "id;question"])
def test_a_title_need_not_have_the_tables_delimiter_or_valid_quotes(tmp_path, header):
    row = "1;Why, then?" if ";" in header else "Why, then?"
    (tmp_path / "a.csv").write_text(f'"Best" questions, March\n\n{header}\n{row}\n')
    (found,) = read_user_file(tmp_path / "a.csv").rows
    assert (found.sample.answer, found.where[-6:]) == ("Why, then?", "line 4")


def test_a_merged_title_and_a_sheet_of_notes_are_passed_over(tmp_path):
    def change(sheet):
        sheet.merge_cells("A1:B2")
        notes = sheet.parent.create_sheet("Notes")
        for row in (["Instructions"], ["question", "What the customer asked"]):
            notes.append(row)

    assert pairs(saved(tmp_path / "a.xlsx", [["Questions"], [], HEADER, *PAIRS], change)) == PAIRS


@pytest.mark.parametrize("gap", [[], [[]]])
def test_a_known_word_in_a_row_of_data_is_no_header(tmp_path, gap):
    rows = [["Message", "Kind"], *gap, ["Hello", "question"], *gap, ["Bye", "review"]]
    with pytest.raises(InputError, match=r"line 1 should be the header.*--columns"):
        read_user_file(saved(tmp_path / "a.csv", rows))
    rows = [["text", "mood"], ["Fine", "good"], ["review", "summary"]]
    assert pairs(saved(tmp_path / "a.csv", rows)) == [["", "Fine"], ["", "review"]]


def test_a_header_may_span_lines_and_a_repeated_one_hides_no_row(tmp_path):
    header = ["id", "Notes\n(free)", *HEADER]
    rows = [header, ["1", "", *PAIRS[0]], [], header, ["2", "", *PAIRS[1]]]
    assert pairs(saved(tmp_path / "a.csv", rows)) == PAIRS


@pytest.mark.parametrize("place", ["A1048576", "Z1048576", "XFD1048576", "XFD1"])
def test_a_formatted_empty_cell_costs_nothing(tmp_path, place):
    path = saved(tmp_path / "a.xlsx", [HEADER, *PAIRS], lambda sheet: setattr(sheet[place], "font", Font(bold=True)))
    started = time.process_time()
    assert pairs(path) == PAIRS
    assert time.process_time() - started < 2


def test_a_merged_range_as_large_as_the_sheet_costs_nothing(tmp_path):
    rows = [[*HEADER, "context"], [*PAIRS[0], "C"], PAIRS[1]]
    small = saved(tmp_path / "small.xlsx", rows, lambda sheet: sheet.merge_cells("C2:C3"))
    with zipfile.ZipFile(small) as source, zipfile.ZipFile(tmp_path / "a.xlsx", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"C2:C3", b"C2:XFD1048576"))
    assert pairs(tmp_path / "a.xlsx") == [[f"C\n\n{question}", answer] for question, answer in PAIRS]


@pytest.mark.parametrize(("column", "error"), [("context", "#REF!"), ("C", "#N/A"), ("system", "#DIV/0!")])
def test_an_error_in_a_cell_that_is_read_is_named(tmp_path, column, error):
    path = saved(tmp_path / "a.xlsx", [[*HEADER, "A", "B", column], ["Which?", "A", "x", "y", error]])
    with pytest.raises(InputError, match=f"cell E2 holds the error {re.escape(error)}"):
        read_user_file(path)
    with pytest.raises(InputError, match="cell E2 holds the error"):
        bench.read_records(path, ["question", column.lower()])


def test_an_error_in_a_cell_that_is_not_read_stops_nothing(tmp_path):
    path = saved(tmp_path / "a.xlsx", [["=TODAY()"], [*HEADER, "price"], [*PAIRS[0], "#N/A"], [*PAIRS[1], "=1+1"]])
    assert pairs(path) == PAIRS
    assert next(bench.read_records(path, HEADER))[1]["price"] == "#N/A"


def test_a_workbooks_values_read_as_they_were_typed(tmp_path):
    values = {0: "0", 3.0: "3", 0.1 + 0.2: "0.3", True: "true", "007": "007"}
    path = saved(tmp_path / "a.xlsx", [HEADER, *(["Q", value] for value in values)])
    assert [answer for _, answer in pairs(path)] == list(values.values())
