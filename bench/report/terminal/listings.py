"""What can be run, and the data that it needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table

from bench.report import formats

if TYPE_CHECKING:
    from bench.workflows.data import NeededData


def print_catalogue(catalogue: Mapping[str, Any], out: Console) -> None:
    for kind in ("defenses", "attacks"):
        table = formats.table(kind, "", "parameters", left=3)
        for plugin in catalogue[kind]:
            table.add_row(plugin["name"], plugin["summary"], ", ".join(plugin["params"]))
        out.print(table)
    for kind in ("profiles", "configs", "mixes"):
        out.print(f"{kind}: {', '.join(catalogue[kind])}")
    out.print("`bench list NAME` describes a defense or an attack, with its parameters.")


def print_plugin(plugin: Mapping[str, Any], out: Console) -> None:
    from bench.runner.specs import format_value  # It imports the plugin API, which the catalogue does without.

    out.print(f"{plugin['name']} (version {plugin['version']})\n\n{plugin['description']}")
    if plugin["params"]:
        table = formats.table("parameter", "default", "", left=3)
        for name, param in plugin["params"].items():
            table.add_row(
                name, "required" if param["required"] else format_value(param["default"]), param["description"]
            )
        out.print(table, "A profile may set other defaults.")


def dataset_table(needed: Sequence[NeededData]) -> Table:
    table = formats.table("dataset", "split", "state", "hub id", "licence", "credit", left=6)
    for data in needed:
        state = f"{data.state}: {data.problem}" if data.problem else data.state
        table.add_row(data.name, data.split, state, data.hub or "-", data.licence, data.credit)
    return table
