"""Reads the built-in, model-written items and queries, which configs/written/README.txt describes."""

import csv
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from bench.common.files import configs_folder


class Cloze(NamedTuple):
    """A fill-in item: a context, and the answer that continues it."""

    context: str
    answer: str
    choices: tuple[str, ...] = ()
    """The answers to choose from. If there are none, the model must produce the answer itself."""


def table_path(name: str) -> Path:
    return configs_folder() / "written" / f"{name}.csv"


def rows(table: str) -> list[dict[str, str]]:
    with table_path(table).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def item_sets(table: str) -> dict[str, list[Cloze]]:
    """Return a table's items, grouped by its `set` column. An item's choices are all the answers in its set."""
    sets = {}
    for label, group in groupby(rows(table), lambda row: row["set"]):
        members = [Cloze(row["context"], f" {row['answer']}") for row in group]
        choices = tuple(member.answer for member in members) if len(members) > 1 else ()
        sets[label] = [member._replace(choices=choices) for member in members]
    return sets
