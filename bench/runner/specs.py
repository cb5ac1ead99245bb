"""Plugins as people write them: `sem:lr=1e-3,epochs=2`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from bench.api.plugin import Plugin
from bench.api.registry import P, Shelf, normalise
from bench.errors import InputError

Spec = str | Mapping[str, Any] | Plugin
"""Text as on the command line, `{name: {parameter: value}}` or `{"name": name, parameter: value}`, or a plugin."""

_VALUE = r'"(?:[^"\\]|\\.)*"|\[[^\]]*\]|[^,]*'
_PIECE = re.compile(rf"\s*(?:([\w-]+)\s*=)?\s*({_VALUE})\s*(?:,|$)")


def parse_values(text: str) -> dict[str, Any]:
    """`a=1,b=2,3` is `a` and the list `b`. Values stay text; their fields' types convert them."""
    found: dict[str, list[Any]] = {}
    key = None
    for name, value in _PIECE.findall(text.strip().rstrip(","))[:-1]:
        if name:
            key = name.lower().replace("-", "_")
            if key in found:
                raise InputError(f"{key} is set twice in {text!r}. Keep one.")
        if key is None:
            raise InputError(f"Can't read {text!r}. Write NAME=VALUE, with commas between, as in lr=1e-3,epochs=2.")
        found.setdefault(key, []).append(_parse_value(value.strip()))
    return {key: values[0] if len(values) == 1 else values for key, values in found.items()}


def _parse_value(text: str) -> Any:
    try:
        return json.loads(text) if text[:1] in ('"', "[") or text == "null" else text
    except ValueError:
        return [piece.strip() for piece in text.strip("[]").split(",")] if text[0] == "[" else text


def format_value(value: Any) -> str:
    plain = isinstance(value, str) and re.fullmatch(r"[\w.+/-]+", value) and value != "null"
    return value if plain else json.dumps(value, separators=(",", ":"))


def format_spec(name: str, params: Mapping[str, Any]) -> str:
    return ":".join([name, ",".join(f"{key}={format_value(value)}" for key, value in params.items())]).rstrip(":")


def label(plugin: Plugin, defaults: Mapping[str, Mapping[str, Any]]) -> str:
    """The plugin's name, with the parameters that a user of this profile would have to give."""
    fields = type(plugin).model_fields
    usual = {key: field.get_default(call_default_factory=True) for key, field in fields.items()}
    usual.update(defaults.get(plugin.name, {}))
    plain = json.loads(json.dumps(usual, default=str))
    return format_spec(plugin.name, {key: value for key, value in plugin.params.items() if value != plain[key]})


def create_all(shelf: Shelf[P], specs: Iterable[Spec], defaults: Mapping[str, Mapping[str, Any]]) -> list[P]:
    """Each plugin once, with its parameters over the profile's defaults for it."""
    plugins: list[P] = []
    for spec in specs:
        if isinstance(spec, Plugin):
            kinds, params = [shelf.check(type(spec))], {key: getattr(spec, key) for key in spec.model_fields_set}
        else:
            name, params = _split(spec, shelf.kind)
            kinds = shelf.every() if normalise(name) == "all" else [shelf.get(name)]
        for kind in kinds:
            plugin = shelf.create(kind, {**defaults.get(kind.name, {}), **params})
            if not any(type(other) is kind and other.params == plugin.params for other in plugins):
                plugins.append(plugin)
    return plugins


def is_all(spec: Spec) -> bool:
    return not isinstance(spec, Plugin) and normalise(_split(spec, "plugin")[0]) == "all"


def create_one(shelf: Shelf[P], spec: Spec, defaults: Mapping[str, Mapping[str, Any]]) -> P:
    plugin, *others = create_all(shelf, [spec], defaults)
    if others:
        raise InputError(f"Name one {shelf.kind} here, not `all`.")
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
