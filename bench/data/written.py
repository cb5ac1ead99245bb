"""The model-written items and queries that ship with the project. configs/written/README.txt describes them."""

import csv
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from bench.common.files import configs_folder


class Cloze(NamedTuple):
    context: str
    answer: str
    choices: tuple[str, ...] = ()
    """With none, the model must write the answer itself."""


def table_path(name: str) -> Path:
    return configs_folder() / "written" / f"{name}.csv"


def rows(table: str) -> list[dict[str, str]]:
    with table_path(table).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def item_sets(table: str) -> dict[str, list[Cloze]]:
    """By the sets' labels. The items of a set offer each other's answers as choices; one alone has no choices."""
    sets = {}
    for label, group in groupby(rows(table), lambda row: row["set"]):
        members = [Cloze(row["context"], f" {row['answer']}") for row in group]
        choices = tuple(member.answer for member in members) if len(members) > 1 else ()
        sets[label] = [member._replace(choices=choices) for member in members]
    return sets
