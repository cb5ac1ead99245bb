"""Parses and formats plugin specs such as `sem:lr=1e-3,epochs=2`, and creates the plugins that they name."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from bench.api.plugin import Plugin
from bench.api.registry import P, PluginRegistry, normalise
from bench.common.errors import InputError
from bench.common.hashing import digest

Spec = str | Mapping[str, Any] | Plugin
"""A plugin instance, command-line text, `{name: {parameter: value}}` or `{"name": name, parameter: value}`."""

_NAME = re.compile(r"\s*(?:([\w-]+)\s*=)?\s*")
_PLAIN = re.compile(r"(\[[^\]]*\]|[^,]*)\s*(?:,|\Z)")
_END = re.compile(r"\s*(?:,|\Z)")


def parse_values(text: str) -> dict[str, Any]:
    """Parse text such as `a=1,b=2,3` into a dict, in which `b` is a list.

    Only quoted strings, lists, objects and `null` are read as JSON. Other values stay text, for pydantic to convert.
    """
    found: dict[str, list[Any]] = {}
    key, rest = None, text.strip().rstrip(",")
    while rest:
        named = _NAME.match(rest)
        assert named
        if named[1]:
            key = named[1].lower().replace("-", "_")
            if key in found:
                raise InputError(f"{key} is set twice in {text!r}. Keep one.")
        if key is None:
            raise InputError(f"Can't read {text!r}. Write NAME=VALUE, with commas between, as in lr=1e-3,epochs=2.")
        value, rest = _first_value(rest[named.end() :])
        found.setdefault(key, []).append(value)
    return {key: values[0] if len(values) == 1 else values for key, values in found.items()}


def _first_value(text: str) -> tuple[Any, str]:
    """Parse the first value in the text, and return it with the text after its comma."""
    if text.startswith(('"', "[", "{", "null")):
        with suppress(ValueError, RecursionError):
            value, length = json.JSONDecoder().raw_decode(text)
            if end := _END.match(text, length):
                return value, text[end.end() :]
    plain = _PLAIN.match(text)
    assert plain
    value = plain[1].strip()
    return [piece.strip() for piece in value.strip("[]").split(",")] if value[:1] == "[" else value, text[plain.end() :]


def format_value(value: Any) -> str:
    plain = isinstance(value, str) and re.fullmatch(r"[\w.+/-]+", value) and value != "null"
    return value if plain else json.dumps(value, separators=(",", ":"))


def format_spec(name: str, params: Mapping[str, Any]) -> str:
    return ":".join([name, ",".join(f"{key}={format_value(value)}" for key, value in params.items())]).rstrip(":")


def label(plugin: Plugin, defaults: Mapping[str, Mapping[str, Any]]) -> str:
    """Return the plugin's spec with only the parameters that differ from its own and the profile's `defaults`."""
    fields = type(plugin).model_fields
    usual = {key: field.get_default(call_default_factory=True) for key, field in fields.items()}
    usual.update(defaults.get(plugin.name, {}))
    plain = json.loads(json.dumps(usual, default=str))
    return format_spec(plugin.name, {key: value for key, value in plugin.params.items() if value != plain[key]})


def create_all(
    plugins_of_kind: PluginRegistry[P], specs: Iterable[Spec], defaults: Mapping[str, Mapping[str, Any]]
) -> list[P]:
    """Create the plugins that the specs name, without repeats. A spec's parameters override `defaults`."""
    plugins: dict[tuple[type[P], str], P] = {}
    for spec in specs:
        if isinstance(spec, Plugin):
            kinds, params = (
                [plugins_of_kind.check(type(spec))],
                {key: getattr(spec, key) for key in spec.model_fields_set},
            )
        else:
            name, params = _split(spec, plugins_of_kind.kind)
            kinds = plugins_of_kind.every() if normalise(name) == "all" else [plugins_of_kind.get(name)]
        for kind in kinds:
            plugin = plugins_of_kind.create(kind, {**defaults.get(kind.name, {}), **params})
            plugins.setdefault((kind, digest(plugin.params)), plugin)
    return list(plugins.values())


def name_of(spec: Spec) -> str:
    return spec.name if isinstance(spec, Plugin) else normalise(_split(spec, "plugin")[0])


def is_all(spec: Spec) -> bool:
    return name_of(spec) == "all"


def is_auto(spec: Spec) -> bool:
    name, params = ("", {}) if isinstance(spec, Plugin) else _split(spec, "attack")
    if normalise(name) == "auto" and params:
        raise InputError("`auto` takes no parameters. Name an attack that needs some beside it.")
    return normalise(name) == "auto"


def create_one(plugins_of_kind: PluginRegistry[P], spec: Spec, defaults: Mapping[str, Mapping[str, Any]]) -> P:
    plugin, *others = create_all(plugins_of_kind, [spec], defaults)
    if others:
        raise InputError(f"Name one {plugins_of_kind.kind} here, not `all`.")
    return plugin


def _split(spec: Any, kind: str) -> tuple[str, dict[str, Any]]:
    if isinstance(spec, str):
        name, _, text = spec.partition(":")
        return name, parse_values(text)
    if isinstance(spec, Mapping) and isinstance(spec.get("name"), str):
        return spec["name"], {key: value for key, value in spec.items() if key != "name"}
    if isinstance(spec, Mapping) and len(spec) == 1:
        ((name, params),) = spec.items()
        if params is None or isinstance(params, Mapping):
            return str(name), dict(params or {})
    raise InputError(f"Can't read the {kind} {spec!r}. Write NAME, NAME:key=value, or `NAME: {{key: value}}`.")


def identity(plugin: Plugin) -> tuple[str, int, dict[str, Any]]:
    return plugin.name, plugin.version, plugin.params
