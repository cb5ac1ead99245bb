"""`bench list`: describes the available plugins, from their docstrings and fields.

Importing a plugin imports torch, which takes seconds. So the built-in ones' descriptions ship in a file, which
`python -m bench.workflows.catalogue` writes.
"""

from __future__ import annotations

import inspect
import json
from collections.abc import Iterable
from importlib.metadata import distribution, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bench.common.files import builtin_configs
from bench.records.built_in import catalogue_file

if TYPE_CHECKING:
    from bench.api.plugin import Plugin
    from bench.api.registry import Registry

KINDS = ("defenses", "attacks")


def describe(plugin: type[Plugin]) -> dict[str, Any]:
    """Return a plugin's name, version, docstring and parameters as plain data."""
    from bench.api.plugin import Attack, Defense, summarise

    params = {
        name: {
            "default": None if field.is_required() else field.get_default(call_default_factory=True),
            "required": field.is_required(),
            "description": " ".join((field.description or "").split()),
        }
        for name, field in plugin.model_fields.items()
    }
    texts = {"summary": summarise(plugin), "description": inspect.cleandoc(plugin.__doc__ or "")}
    found = {"name": plugin.name, "version": plugin.version, **texts, "params": params}
    if issubclass(plugin, Attack):
        found.update(needs=sorted(need.name.lower() for need in plugin.needs), aims=sorted(plugin.aims))
    elif issubclass(plugin, Defense):
        found.update(paper=plugin.paper, claim=plugin.claim)
    return found


def described(name: str, files: Iterable[str | Path] = ()) -> dict[str, Any]:
    """Find the plugin with this name, also in the plugin `files`, and describe it."""
    from bench.api.registry import Registry

    return describe(Registry(files).find(name))


def catalogue(files: Iterable[str | Path] = ()) -> dict[str, Any]:
    """Describe all plugins, including those in the plugin `files`, and name the shipped profiles, configs and mixes."""
    found = {**json.loads(catalogue_file().read_bytes()), "problems": []}
    if files or any(_third_party_names(kind) for kind in KINDS):
        from bench.api.registry import Registry

        found = _survey(Registry(files), found)
    folders = {"profiles": "profiles", "configs": "matrices", "mixes": "mixes"}
    return {**found, **{name: list(builtin_configs(folder)) for name, folder in folders.items()}}


def built_in() -> str:
    """Describe the built-in plugins as JSON, for configs/catalogue.json."""
    plugins = {kind: {point.load() for point in _own_entry_points(kind)} for kind in KINDS}
    return json.dumps({kind: sorted(map(describe, plugins[kind]), key=_name) for kind in KINDS}, indent=1) + "\n"


def _own_entry_points(kind: str) -> set[Any]:
    return set(distribution("semiopen-bench").entry_points.select(group=f"bench.{kind}"))


def _third_party_names(kind: str) -> set[str]:
    return {point.name for point in set(entry_points(group=f"bench.{kind}")) - _own_entry_points(kind)}


def _survey(registry: Registry, known: dict[str, Any]) -> dict[str, Any]:
    """Add the other packages' and files' plugins to the `known` ones, and list those that fail to load."""
    found: dict[str, Any] = {"problems": []}
    for kind in KINDS:
        plugins_of_kind = getattr(registry, kind)
        plugins, problems = plugins_of_kind.survey(
            plugins_of_kind.names - {point.name for point in _own_entry_points(kind)} | _third_party_names(kind)
        )
        found[kind] = sorted([*known[kind], *map(describe, plugins)], key=_name)
        found["problems"] += problems
    return found


def _name(plugin: dict[str, Any]) -> str:
    return str(plugin["name"])


if __name__ == "__main__":
    catalogue_file().write_text(built_in(), encoding="utf-8")
