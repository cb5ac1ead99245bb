"""Rows of plain values as a pandas DataFrame whose columns and types don't depend on what the rows hold."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

Columns = Mapping[str, str]
"""Each column's pandas type, in order."""


def columns(**names_by_type: str) -> dict[str, str]:
    """From names with spaces between, such as `columns(text="model dtype", whole="seed")`."""
    types = {"text": "string", "whole": "Int64", "number": "float64", "flag": "boolean"}
    return {name: types[kind] for kind, names in names_by_type.items() for name in names.split()}


def frame_of(rows: Iterable[Mapping[str, Any]], known: Columns) -> pd.DataFrame:
    """The `known` columns are there even with no rows. Any others follow them, and hold numbers."""
    import pandas as pd  # It takes most of a second, which a command that prints no frame shouldn't wait for.

    rows = list(rows)
    types = {**known, **{name: "float64" for row in rows for name in row if name not in known}}
    return pd.DataFrame({name: pd.Series([row.get(name) for row in rows], dtype=kind) for name, kind in types.items()})
