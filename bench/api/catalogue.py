"""Descriptions of what can be run, taken from the plugins' own docstrings and fields."""

import inspect
from typing import Any

from bench.api.plugin import Plugin
from bench.api.registry import Registry
from bench.files import shipped


def describe(plugin: type[Plugin]) -> dict[str, Any]:
    params = {
        name: {
            "default": None if field.is_required() else field.get_default(call_default_factory=True),
            "required": field.is_required(),
            "description": " ".join((field.description or "").split()),
        }
        for name, field in plugin.model_fields.items()
    }
    texts = {"summary": summarise(plugin), "description": inspect.cleandoc(plugin.__doc__ or "")}
    return {"name": plugin.name, "version": plugin.version, **texts, "params": params}


def summarise(plugin: type[Plugin]) -> str:
    return " ".join(inspect.cleandoc(plugin.__doc__ or "").partition("\n\n")[0].split())


def catalogue(registry: Registry) -> dict[str, Any]:
    (defenses, bad_defenses), (attacks, bad_attacks) = registry.defenses.survey(), registry.attacks.survey()
    return {
        "defenses": [describe(plugin) for plugin in defenses],
        "attacks": [describe(plugin) for plugin in attacks],
        "profiles": list(shipped("profiles")),
        "configs": list(shipped("matrices")),
        "mixes": list(shipped("mixes")),
        "problems": bad_defenses + bad_attacks,
    }
