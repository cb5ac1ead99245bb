"""Finds a table's header row below any title, and maps the cells of later rows to its column names."""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from bench.common.errors import InputError
from bench.data.limits import check_shape
from bench.data.user_files.notices import excerpt
from bench.data.user_files.rows import BrokenCell, Table, normalise_name, row_from_pairs, text_of

MAX_TITLE_ROWS = 20
"""The most rows that may come before the header, not counting blank rows."""
LONE_HEADERS = ("text", "question", "prompt", "query", "instruction")
"""The names accepted as the header of a one-column table. Any other single word may be a title or a row of data."""


class Expected(NamedTuple):
    """The column names that a reader looks for, in normalised form."""

    known: Collection[str]
    fix: str
    """The advice for the error message if the table has none of the known columns."""
    own: Collection[str] = ()
    """The names in `known` that the user gave with `--columns`."""

    def may_stand_alone(self, name: str) -> bool:
        """Whether `name` can be the header of a table that has only one column."""
        return name in self.own or (name in self.known and name.removesuffix("s") in LONE_HEADERS)


class GridRow(NamedTuple):
    """A non-blank row of a CSV file or a sheet, before its cells are matched to column names."""

    where: str
    first: int
    """The number of the row's first line in a text file, or its row number in a sheet."""
    last: int
    cells: Sequence[str | BrokenCell]

    @property
    def names(self) -> list[str]:
        return [normalise_name(str(cell)) for cell in self.cells if cell]


def top_rows(rows: Iterable[GridRow]) -> list[GridRow]:
    """Return the leading rows in which a header is searched for, plus one more."""
    return list(islice(rows, MAX_TITLE_ROWS + 2))


def find_header(top: Sequence[GridRow], expected: Expected) -> GridRow | None:
    """Return the row that names the columns, or None. Titles and data rows that contain a known name are skipped."""
    names = [row.names for row in top]
    known = [len({name for name in own if name in expected.known}) for own in names]

    def follows_blank(place: int) -> bool:
        return 0 < place < len(top) and top[place].first > top[place - 1].last + 1

    def is_set_off(place: int) -> bool:
        """Whether the row holds only short names, and starts a block of rows after a blank line."""
        short = all(re.fullmatch(r"[\w#()/]{1,30}", name) for name in names[place])
        return short and follows_blank(place) and place + 1 < len(top) and not follows_blank(place + 1)

    def is_header(place: int) -> bool:
        if place == 0 or known[place] > 1:
            return True
        if len(names[place]) == 1:
            return expected.may_stand_alone(names[place][0])
        return all(len(above) < len(names[place]) for above in names[:place]) or is_set_off(place)

    def shows_as_title(place: int, earlier: int) -> bool:
        """Whether this row shows that an earlier one with a known name was only a title."""
        if len(names[earlier]) == 1 < len(names[place]):
            return known[place] > 1 or is_set_off(place)
        stronger = known[place] >= max(known[earlier], 2) and (known[place] == len(names[place]) or is_set_off(place))
        return stronger and (place == earlier + 1 or (known[earlier] == 1 and is_set_off(place)))

    found = None
    for place in range(min(len(top), MAX_TITLE_ROWS + 1)):
        if known[place] and (is_header(place) if found is None else shows_as_title(place, found)):
            found = place
    return None if found is None else top[found]


def no_header(top: Sequence[GridRow], expected: Expected) -> InputError:
    """Build the error for a table with no recognised header. It quotes the row that most resembles one."""
    adjoining = [row for row, below in pairwise(top) if below.first == row.last + 1]
    row = top[0] if len(top[0].names) > 1 and top[0] in adjoining else max(adjoining or top, key=lambda r: len(r.names))
    cells = ", ".join(str(cell) for cell in row.cells if cell)
    return InputError(f"{row.where} should be the header, but names no known column: {cells[:80]!r}. {expected.fix}")


def title_notes(top: Sequence[GridRow], header: GridRow) -> list[str]:
    """Return a note for the user about the rows above the header, or no note if there are none."""
    title = [" ".join(str(cell) for cell in row.cells if cell) for row in top if row.first < header.first]
    rows = "The row above the header is" if len(title) == 1 else f"The {len(title)} rows above the header are"
    return [f"{rows} ignored as a title ({excerpt(title[0])})"] if title else []


def table_of(path: Path, rows: Iterable[GridRow], count: int, too_wide: str) -> Table:
    """Build a table from a header row followed by `count` data rows.

    `too_wide` is the advice for the error message if a row has more cells than the header.
    """
    rows = iter(rows)
    first = next(rows)
    header = [normalise_name(text_of(cell, "the header", first.where)) for cell in first.cells]
    width = max(number for number, name in enumerate(header, 1) if name)
    check_shape(path, count, width, count * width)
    header = header[:width]
    places = row_from_pairs((name, place) for place, name in enumerate(header) if name)
    found, unnamed = [], dict[int, str | BrokenCell]()
    for where, _, _, given in rows:
        if any(given[width:]):
            raise InputError(f"{where} has more cells than the header's {width}. {too_wide}")
        cells = [*given[:width], *[""] * (width - len(given))]
        if all(normalise_name(str(cell)) == name for cell, name in zip(cells, header, strict=True)):
            continue  # Joined exports repeat their header.
        found.append((where, {name: cells[place] for name, place in places.items()}))
        if len(places) < width:
            unnamed = {n + 1: cell for n, cell in enumerate(cells) if cell and not header[n]} | unnamed
    return Table(found, [f"Column {n} has no name, and is ignored ({excerpt(cell)})" for n, cell in unnamed.items()])
