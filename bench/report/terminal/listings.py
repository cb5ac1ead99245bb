"""Prints the short tables of `bench list`, `data`, `cache`, `eval` and `export`.

`bench list` answers at once only while nothing here imports torch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table

from bench.common.files import format_bytes
from bench.report import formats
from bench.report.formats import number, percent

if TYPE_CHECKING:
    from bench.serving.export.manifest import Manifest
    from bench.tasks.task import Outcome
    from bench.workflows.cache import Cached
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
    out.print("Attacks chain: `--attack table+heal` runs one and then the next, on one copy and in one budget.")


def print_plugin(plugin: Mapping[str, Any], out: Console) -> None:
    from bench.runner.specs import format_value  # It imports the plugin API, which the catalogue does without.

    out.print(f"{plugin['name']} (version {plugin['version']})\n\n{plugin['description']}")
    if plugin.get("refines"):
        out.print("\nIt can follow another attack in a chain.")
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


def print_cache(found: Sequence[Cached], pruned: bool, out: Console) -> None:
    table = formats.table("kind", "holds", "folder", "files", "size", *["freed"] * pruned, left=3)
    for kind in found:
        table.add_row(
            kind.kind,
            kind.holds,
            kind.folder,
            f"{kind.files:,}",
            format_bytes(kind.bytes),
            *[format_bytes(kind.freed)] * pruned,
        )
    out.print(table if found else "Nothing is cached.")


def outcome_json(results: Mapping[str, Mapping[str, Outcome]]) -> dict[str, Any]:
    """Return the JSON of `bench eval`, by task. A task with several rows gives its first, and all under `rows`."""
    found = {}
    for task, outcomes in results.items():
        rows = {row: outcome.model_dump(mode="json") for row, outcome in outcomes.items()}
        found[task] = {**next(iter(rows.values())), **({"rows": rows} if len(rows) > 1 else {})}
    return found


def outcome_table(results: Mapping[str, Mapping[str, Outcome]]) -> Table:
    table = formats.table("task", "metric", "shots", "items", "chance", "score", left=2)
    for outcomes in results.values():
        for row, found in outcomes.items():
            figures = (
                [percent(found.chance), percent(found.score)]
                if found.kind == "accuracy"
                else ["-", number(found.score)]
            )
            table.add_row(row, found.metric, str(found.shots), f"{found.n:,} of {found.total:,}", *figures)
    return table


def print_export(manifest: Manifest, out: Console) -> None:
    from bench.serving.export.manifest import SIDES

    share = percent(manifest.secured_parameters / manifest.parameters)
    out.print(f"{manifest.model} under {manifest.defense}: {manifest.secured_parameters:,} weights secured ({share})")
    table = formats.table("folder", "files", "megabytes")
    for side in SIDES:
        sizes = [entry.bytes for name, entry in manifest.files.items() if name.startswith(f"{side}/")]
        table.add_row(f"{side}/", str(len(sizes)), f"{sum(sizes) / 1e6:,.1f}")
    out.print(table)
    out.print("Only public/ is for the customer to read.")
