"""Reads JSON and JSON Lines files, and parses lists and objects that are written as text in a table's cell."""

import ast
import json
import re
import warnings
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from bench.common.errors import InputError
from bench.data.limits import MAX_PRINTED_CHARACTERS, check_shape, too_deep
from bench.data.user_files.rows import Located, filled_lines, row_from_pairs, split_lines

WRAPPERS = ("data", "rows", "records", "items", "examples", "samples")
_PRINTED = re.compile(
    r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|(array\()|((?:,\s*dtype=[^)]{0,40})?\))|([\w.+-]+|.)""", re.S
)
"""Tokenises printed Python: a string, the start of `array(...)`, its end, or any other token."""
_TWO_OBJECT_LINES = re.compile(r"\s*\{.*+\n\s*\{")

# Numbers stay as they were spelled, so that the answer 1.50 doesn't become 1.5.
_DECODER = json.JSONDecoder(
    object_pairs_hook=row_from_pairs, parse_int=str, parse_float=str, parse_constant=lambda _: None
)


def parse_json(text: str, where: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if error.lineno > 1 else f"column {error.colno}"
        raise InputError(
            f"{where} is not valid JSON ({error.msg}: {place}). Write one object a line, or one list of objects."
        ) from error
    except RecursionError as error:
        raise too_deep(where) from error


def parse_nested(value: Any) -> Any:
    """Parse a string that holds a list or object, in JSON or as Python or numpy print it. Return other values as is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return _DECODER.decode(value)
        if len(value) > MAX_PRINTED_CHARACTERS:
            return value
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _DECODER.decode(json.dumps(ast.literal_eval(_with_commas(value.strip()))))
    return value


def _with_commas(text: str) -> str:
    """Rewrite numpy's printed arrays, `['a' 'b']` and `array(['a'], dtype=object)`, as valid Python lists."""
    pieces, inside = [], 0
    for string, wrapper, ending, other in _PRINTED.findall(text):
        inside += bool(wrapper)
        if ending and inside:
            inside -= 1
        elif not wrapper:
            pieces.append(string or ending or other)
    values = [piece for piece in pieces if not piece.isspace()]
    following = zip(values, [*values[1:], "]"], strict=False)
    return "".join(a + "," * (a[-1] not in "[{(,:" and b[0] not in "]}),:") for a, b in following)


def is_chat(value: Any) -> bool:
    """Whether `value` is a list of chat messages."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def json_rows(path: Path, text: str, known: Collection[str]) -> list[Located]:
    """Parse the text of a JSON or JSON Lines file into rows. `known` holds the column names to look for."""
    if _TWO_OBJECT_LINES.match(text):
        lines = filled_lines(path, split_lines(path, text))
        values = [(where, parse_json(line.lstrip("\ufeff"), where)) for where, line in lines]
    elif text.strip():
        items = _items(parse_json(text, str(path)), known, path)
        check_shape(path, rows=len(items))
        values = [(f"{path}, item {n}", item) for n, item in enumerate(items, 1)]
    else:
        values = []
    if "text" in known and all(isinstance(value, str) for _, value in values):
        return [(where, {"text": value}) for where, value in values]
    values = [(where, {"messages": value} if is_chat(value) else value) for where, value in values]
    for where, value in values:
        if not isinstance(value, dict):
            raise InputError(f'{where} is not an object. Write it like {{"question": "...", "answer": "..."}}.')
    return values


def _items(content: Any, known: Collection[str], path: Path) -> list[Any]:
    """Return the rows of a JSON document: a list of rows, an object around such a list, whole columns, or one row."""
    if not isinstance(content, dict):
        return content if isinstance(content, list) else [content]
    if content.keys() - {"index"} == {"columns", "data"}:  # pandas' `orient="split"`.
        with suppress(TypeError, ValueError, AttributeError):
            return [row_from_pairs(zip(content["columns"], cells, strict=True)) for cells in content["data"]]
    if len(content) == 1 and isinstance(wrapped := next(map(content.get, content.keys() & WRAPPERS), None), list):
        return wrapped
    lists = [name for name, value in content.items() if _holds_rows(value, known)]
    beside = [name for name in content if name in known and name not in lists]
    if lists and (not beside or any(name in WRAPPERS for name in lists)):
        if len(lists) > 1:
            raise InputError(
                f"{path} holds several lists of rows: {', '.join(map(repr, lists))}. Save the one to use on its own."
            )
        # The fields beside the list, such as a system prompt, apply to every row.
        shared = {name: value for name, value in content.items() if name not in lists}
        check_shape(path, values=len(shared) * len(content[lists[0]]))
        return [{**shared, **row} if isinstance(row, dict) else row for row in content[lists[0]]]
    columns = [list(value.values()) if _is_numbered(value) else value for value in content.values()]
    if all(isinstance(column, list) and len(column) == len(columns[0]) and not is_chat(column) for column in columns):
        check_shape(path, rows=max(map(len, columns), default=0))
        return [dict(zip(content, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return [content]


def _holds_rows(value: Any, known: Collection[str]) -> bool:
    rows = value if isinstance(value, list) and not is_chat(value) else []
    return any(isinstance(row, dict) and any(name in known for name in row) for row in rows)


def _is_numbered(value: Any) -> bool:
    return isinstance(value, dict) and all(map(str.isdecimal, value))
