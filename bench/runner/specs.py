"""Parses and formats plugin specs such as `sem:lr=1e-3,epochs=2` or `table+heal`, and creates their plugins."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, cast

from bench.api.plugin import Attack, Plugin
from bench.api.registry import P, PluginRegistry, normalise
from bench.common.errors import InputError, unknown_name
from bench.common.hashing import digest
from bench.runner.chains.chain import Chain, given_steps, step_keys

Spec = str | Mapping[str, Any] | Plugin
"""A plugin instance, command-line text, `{name: {parameter: value}}` or `{"name": name, parameter: value}`.

In a mapping, the parameters of a chain `a+b` are given by step, as in `{"a+b": {"b": {parameter: value}}}`."""

_NAME = re.compile(r"\s*(?:([\w-]+)\s*=)?\s*")
_PLAIN = re.compile(r"(\[[^\]]*\]|[^,]*)\s*(?:,|\Z)")
_END = re.compile(r"\s*(?:,|\Z)")
_PLUS = re.compile(r"""(?<=[=,\[{:])\s*"(?:\\.|[^"\\])*"|(?P<plus>\+)""")
"""Finds each plus sign, and steps over the quoted strings, in which one is plain text."""
_NEXT_STEP = re.compile(r"\s*([\w-]+)\s*(?=[:+]|\Z)")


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
    plain = plain and not re.search(r"\+([a-zA-Z][\w-]*)?(\+|\Z)", value)  # That could be read as a chain's next step.
    return value if plain else json.dumps(value, separators=(",", ":"))


def format_spec(name: str, params: Mapping[str, Any]) -> str:
    if "+" in name:
        return "+".join(format_spec(*step) for step in _keyed_steps(name, params))
    return ":".join([name, ",".join(f"{key}={format_value(value)}" for key, value in params.items())]).rstrip(":")


def label(plugin: Plugin, defaults: Mapping[str, Mapping[str, Any]]) -> str:
    """Return the plugin's spec with only the parameters that differ from its own and the profile's `defaults`."""
    if steps := given_steps(plugin):
        return "+".join(label(step, defaults) for step in steps)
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
        for plugin in _create(plugins_of_kind, spec, defaults):
            plugins.setdefault((type(plugin), digest(plugin.name, plugin.params)), plugin)
    return list(plugins.values())


def _create(plugins_of_kind: PluginRegistry[P], spec: Spec, defaults: Mapping[str, Mapping[str, Any]]) -> list[P]:
    if plugins_of_kind.base is Attack and len(steps := split_chain(spec, plugins_of_kind.names)) > 1:
        if any(name_of(step) in ("", "all", "auto") for step in steps):
            raise InputError(f"Each step of the chain {spec!r} must name one attack, as in mask-strip+heal.")
        return [cast(P, Chain(*(cast(Attack, create_one(plugins_of_kind, step, defaults)) for step in steps)))]
    if isinstance(spec, Plugin):
        kinds, params = [plugins_of_kind.check(type(spec))], {key: getattr(spec, key) for key in spec.model_fields_set}
    else:
        name, params = _split(spec, plugins_of_kind.kind)
        kinds = plugins_of_kind.every() if normalise(name) == "all" else [plugins_of_kind.get(name)]
    return [plugins_of_kind.create(kind, {**defaults.get(kind.name, {}), **params}) for kind in kinds]


def split_chain(spec: Spec, attacks: Collection[str]) -> list[Spec]:
    """Return the spec of each step of a chain, or only `spec` if it is no chain. `attacks` are the known names."""
    if isinstance(spec, Plugin):
        return list(given_steps(spec) or [spec])
    if not isinstance(spec, str):
        name, params = _split(spec, "attack")
        return [{"name": step, **own} for step, own in _keyed_steps(name, params)] if "+" in name else [spec]
    steps: list[Spec] = []
    start = 0
    for found in _PLUS.finditer(spec):
        if found["plus"] and _ends_step(spec[start : found.start()], spec[found.end() :], attacks):
            steps.append(spec[start : found.start()])
            start = found.end()
    return [*steps, spec[start:]]


def _ends_step(before: str, after: str, attacks: Collection[str]) -> bool:
    """Return whether the plus sign between these two texts ends a step, or else is part of a parameter's value."""
    if ":" not in before:
        return True
    value, following = re.split(r"[=,]", before)[-1], _NEXT_STEP.match(after)
    if not following or os.path.exists(os.path.expanduser(f"{value}+{following[1]}")):
        return False
    if normalise(following[1]) in attacks:
        return True
    try:
        float(value)
    except ValueError:
        return False
    return True  # No value goes on after a whole number, so what follows is an attack's name, misspelt.


def _keyed_steps(name: str, params: Mapping[str, Any]) -> list[tuple[str, Mapping[str, Any]]]:
    """Pair each step in a chain's name with its parameters, which `params` holds by step."""
    names = [normalise(step) for step in name.split("+")]
    keys = step_keys(names)
    for key, own in params.items():
        if key not in keys:
            raise InputError(f"Give the parameters of {name} by step. {unknown_name('step', str(key), keys)}")
        if not isinstance(own, Mapping | None):
            raise InputError(f"In {name}, write the parameters of {key} as `{key}: {{parameter: value}}`.")
    return [(step, params.get(key) or {}) for step, key in zip(names, keys, strict=True)]


def name_of(spec: Spec) -> str:
    """Return the name that a spec starts with, without reading its parameters."""
    if isinstance(spec, Plugin):
        return spec.name
    return normalise(spec.partition(":")[0] if isinstance(spec, str) else _split(spec, "plugin")[0])


def is_all(spec: Spec) -> bool:
    return name_of(spec) == "all"


def is_auto(spec: Spec) -> bool:
    if name_of(spec) == "auto" and _split(spec, "attack")[1]:
        raise InputError("`auto` takes no parameters. Name an attack that needs some beside it.")
    return name_of(spec) == "auto"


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
    """Return the name, version and parameters that decide a plugin's results, with those of a chain's steps."""
    steps = given_steps(plugin)
    return plugin.name, plugin.version, {"steps": list(map(identity, steps))} if steps else plugin.params
