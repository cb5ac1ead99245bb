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
    from bench.api.plugin import Attack, Plugin
    from bench.api.registry import Registry

KINDS = ("defenses", "attacks")


def describe(kind: type[Plugin]) -> dict[str, Any]:
    """Return a plugin's name, version, docstring and parameters as plain data."""
    from bench.api.plugin import Attack, Defense, summarise
    from bench.runner.chains.chain import Chain

    params = {
        name: {
            "default": None if field.is_required() else field.get_default(call_default_factory=True),
            "required": field.is_required(),
            "description": " ".join((field.description or "").split()),
        }
        for name, field in kind.model_fields.items()
    }
    # What a chain needs and aims at may follow from its steps, which only an instance has.
    has_steps = issubclass(kind, Chain) and not any(param["required"] for param in params.values())
    plugin: Any = kind() if has_steps else kind
    texts = {"summary": summarise(kind), "description": inspect.cleandoc(kind.__doc__ or "")}
    found = {"name": plugin.name, "version": plugin.version, **texts, "params": params}
    if issubclass(kind, Attack):
        found.update(_traits(plugin))
    elif issubclass(kind, Defense):
        found.update(paper=kind.paper, claim=kind.claim)
    return found


def _traits(attack: Attack | type[Attack]) -> dict[str, Any]:
    """Return what an attack needs and aims at, whether it scales, and whether it can be a chain's later step."""
    from bench.runner.chains.chain import can_refine

    needs = sorted(need.name.lower() for need in attack.needs)
    return {"needs": needs, "aims": sorted(attack.aims), "scales": attack.scales, "refines": can_refine(attack)}


def described(name: str, files: Iterable[str | Path] = ()) -> dict[str, Any]:
    """Find the plugin or the chain with this name, also in the plugin `files`, and describe it."""
    from bench.api.registry import Registry
    from bench.runner.chains.chain import given_steps, step_keys
    from bench.runner.specs import create_one

    registry = Registry(files)
    if "+" not in name:
        return describe(registry.find(name))
    chain = create_one(registry.attacks, name, {})
    steps = [describe(type(step)) for step in given_steps(chain)]
    if not steps:
        return describe(type(chain))
    summary = f"Run {', then '.join(step['name'] for step in steps)}, on one replica and in one budget."
    keyed = dict(zip(step_keys(map(_name, steps)), steps, strict=True))
    return {
        "name": chain.name,
        "version": chain.version,
        "summary": summary,
        "description": "\n\n".join([summary, *(f"{step['name']}: {step['summary']}" for step in steps)]),
        "params": {f"{key}:{one}": param for key, step in keyed.items() for one, param in step["params"].items()},
        **_traits(chain),
    }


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
