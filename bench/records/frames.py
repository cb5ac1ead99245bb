"""Builds pandas DataFrames whose columns and dtypes are fixed, whatever the rows hold."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

Columns = Mapping[str, str]
"""A map from each column's name to its pandas dtype, in column order."""


def columns(**names_by_type: str) -> dict[str, str]:
    """Map space-separated column names to dtypes, as in `columns(text="model dtype", whole="seed")`."""
    types = {"text": "string", "whole": "Int64", "number": "float64", "flag": "boolean"}
    return {name: types[kind] for kind, names in names_by_type.items() for name in names.split()}


def frame_of(rows: Iterable[Mapping[str, Any]], known: Columns) -> pd.DataFrame:
    """Build a DataFrame with the `known` columns, even if there are no rows. Other keys become float columns."""
    import pandas as pd  # It takes most of a second, which a command that prints no frame shouldn't wait for.

    rows = list(rows)
    types = {**known, **{name: "float64" for row in rows for name in row if name not in known}}
    return pd.DataFrame({name: pd.Series([row.get(name) for row in rows], dtype=kind) for name, kind in types.items()})
