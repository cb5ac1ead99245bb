"""Reads and merges a run's settings. Flags override the config file, which overrides the profile."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Mapping
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from bench.api.amounts import parse_amount
from bench.api.budget import Budget
from bench.api.registry import explain, normalise
from bench.common.errors import InputError, unknown_name
from bench.common.files import builtin_configs
from bench.common.yaml_files import read_yaml
from bench.data.user_files.naming import normalise_columns
from bench.runner.budgets import parse_budgets

log = logging.getLogger(__name__)

DEFAULT_PROFILE, FALLBACK_PROFILE = "quick", "offline"
MAX_MODELS = 1000


def _listed(value: Any) -> Any:
    """Convert a value to a list without repeats. A string is split at its commas, and another value is wrapped."""
    if isinstance(value, str):
        value = [name.strip() for name in value.strip("[]").split(",") if name.strip()]
    values = list(value) if isinstance(value, list | tuple) else [value]
    return list({repr(item): item for item in values}.values())


def _parse_count(value: Any) -> Any:
    """Let a count be written as "1e6" or "1M", and raise an error for a boolean."""
    if isinstance(value, bool):
        raise ValueError("Give a number, or null for no limit")
    is_short = isinstance(value, str) and re.fullmatch(r"[\d.]+([eE]\d+|[kKMBG])", value)
    return parse_amount(value, "A count").value if is_short else value


Listed = BeforeValidator(_listed)
Normalisable = Literal["piqa", "hellaswag", "arc_easy", "arc_challenge", "openbookqa", "mathqa"]
Count = Annotated[PositiveInt, BeforeValidator(_parse_count)]


class Settings(BaseModel):
    """The settings that all cells on one model share. docs/running.md describes each field."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    profile: str
    model: str
    base: str | None = None
    seeds: Annotated[list[int], Listed, Field(min_length=1)] = [42]
    tasks: Annotated[list[str], Listed] = []
    acc_norm: Annotated[list[Normalisable], Listed] = []
    limit: Count | None = None
    eval_data: str | None = None
    columns: Annotated[str | None, BeforeValidator(normalise_columns)] = None
    queries: str
    complete_data: bool = False
    chat_template: bool = False
    query_length: Annotated[int, Field(ge=8)] = 512
    budget: list[Budget] = []
    """The caps that the values of `--budget` name. `ModelSetup.budgets` adds the FLOPs that go with tokens."""
    query_tokens: Count | None = None
    flops: PositiveFloat | None = None
    flops_per_parameter: PositiveFloat | None = None
    prose: Literal["wikitext", "nightly-text", "articles"] = "wikitext"
    fidelity_tokens: Count = 4096
    milestones: Annotated[list[Annotated[float, Field(gt=0, lt=1)]], Listed] = []
    milestone_limit: Count = 20
    device: str | None = None
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    autocast: bool = True
    full_training: bool = False
    pass_tokens: Count | None = None
    code_judge: Literal["builtin", "bigcode"] = "builtin"
    judge: str | None = None
    defaults: dict[str, dict[str, Any]] = {}


CAPS = ("query_tokens", "flops")
MATRIX_KEYS = ("defenses", "attacks", "models")
_SINGULAR = {"defense": "defenses", "attack": "attacks", "seed": "seeds", "task": "tasks", "budgets": "budget"}
_PATHS = ("model", "base", "queries", "eval_data")


def read_config(name: str | Path) -> dict[str, Any]:
    """Read a config from a YAML file, or a shipped one by name. Paths in a file are relative to its folder."""
    matrices, path = builtin_configs("matrices"), Path(name).expanduser()
    if not path.is_file():
        if path.suffix or len(path.parts) > 1:
            raise InputError(f"There is no config file {path}. Check the path.")
        if normalise(str(name)) not in matrices:
            raise unknown_name("config", str(name), matrices)
        path = matrices[normalise(str(name))]
    config = _resolve_paths(
        normalise_settings(upgraded_settings(read_yaml(path), path.name), path.name, MATRIX_KEYS), path.parent
    )
    entries = [{"model": entry} if isinstance(entry, str) else entry for entry in as_list(config.get("models"))]
    if len(entries) > MAX_MODELS:
        raise InputError(f"{path.name} names {len(entries):,} models, over the limit of {MAX_MODELS:,}. Split it.")
    if not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"In {path.name}, each of `models` must be a model's name, or settings with a `model`.")
    entries = [upgraded_settings(entry, path.name) for entry in entries]
    config["models"] = [
        _resolve_paths(normalise_settings(entry, path.name, ("defenses", "attacks")), path.parent) for entry in entries
    ]
    return config


def upgraded_settings(stored: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Replace or drop a file's settings that no longer exist. Each change is logged, since it changes figures."""
    renamed = {"offline_next_word": "nightly_next_word", "offline_continuation": "nightly_continuation"}
    settings: dict[str, Any] = {}
    for key, value in stored.items():
        name = str(key).lower().replace("-", "_")
        if name == "label_accuracy":
            log.warning("In %s, %s is ignored: with a base, a file of labels is scored by accuracy.", where, key)
        elif name == "prose" and value == "python-text":
            log.warning("In %s, the prose python-text no longer exists, so articles is used.", where)
            settings[key] = "articles"
        elif name in ("task", "tasks") and (gone := [task for task in renamed if task in _listed(value)]):
            log.warning("In %s, the nightly tasks stand in for %s, which no longer exist.", where, " and ".join(gone))
            settings[key] = [renamed.get(task, task) for task in _listed(value)]
        else:
            settings[key] = value
    return settings


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def normalise_settings(layer: Mapping[str, Any], where: str, extra: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return the settings under their field names, accepting flags' spellings too. Unknown keys raise `InputError`.

    `where` names their source in errors, and `extra` lists further keys to allow.
    """
    normalised = {}
    for key, value in layer.items():
        name = str(key).lower().replace("-", "_")
        name = _SINGULAR.get(name, name)
        if name not in (*Settings.model_fields, *extra):
            raise InputError(f"In {where}: {unknown_name('setting', str(key), [*Settings.model_fields, *extra])}")
        if name in normalised:
            raise InputError(f"In {where}, {name} is set twice. Keep one.")
        normalised[name] = str(value) if isinstance(value, Path) else value
    return normalised


def _resolve_paths(layer: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Resolve the paths in a config against the config's folder, where they exist there."""

    def resolve(value: Any) -> Any:
        return str(folder / value) if isinstance(value, str) and value and (folder / value).exists() else value

    found = {key: resolve(layer[key]) for key in _PATHS if key in layer}
    if "tasks" in layer:
        found["tasks"] = [resolve(task) if str(task).endswith(".yaml") else task for task in _listed(layer["tasks"])]
    return {**layer, **found}


def read_profile(name: str) -> dict[str, Any]:
    return deepcopy(_profile(name))


@cache
def _profile(name: str) -> dict[str, Any]:
    profiles = builtin_configs("profiles")
    if normalise(name) not in profiles:
        raise unknown_name("profile", name, profiles)
    profile = read_yaml(profiles[normalise(name)])
    parent = read_profile(profile.pop("extends")) if "extends" in profile else {}
    return {**merge(parent, profile), "profile": normalise(name)}


def profile_defaults(name: str) -> Mapping[str, Mapping[str, Any]]:
    """Return the default parameters that a profile sets, by plugin name."""
    return _profile(name)["defaults"]


def profile_value(profile: str, setting: str) -> Any:
    """Return the value that a setting has under a profile, if the user gives none."""
    return _profile(profile).get(setting, Settings.model_fields[setting].default)


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge layers of settings, with later layers winning. Plugins' `defaults` merge parameter by parameter."""
    merged: dict[str, Any] = {}
    defaults: dict[str, dict[str, Any]] = {}
    for layer in layers:
        merged.update(layer)
        given = layer.get("defaults", {})
        if not isinstance(given, dict) or not all(isinstance(params, dict) for params in given.values()):
            raise InputError("`defaults` must map each plugin's name to its parameters, as in `sem: {lr: 1e-3}`.")
        names = [normalise(str(name)) for name in given]
        if len(set(names)) < len(names):
            raise InputError(f"In `defaults`, {Counter(names).most_common(1)[0][0]} is set twice. Keep one.")
        for name, params in zip(names, given.values(), strict=True):
            defaults[name] = {**defaults.get(name, {}), **params}
    return {**merged, "defaults": defaults}


def override(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge a user's layers of settings. A layer's `budget` also replaces the caps that earlier layers set."""
    merged: dict[str, Any] = {}
    for layer in layers:
        replaced = CAPS if layer.get("budget") else ()
        merged = merge({key: value for key, value in merged.items() if key not in replaced}, layer)
    return merged


def resolve_settings(chosen: Mapping[str, Any], profile: str) -> Settings:
    """Fill in the user's chosen settings from the profile, and validate them as `Settings`."""
    inherited = read_profile(profile)
    if chosen.get("eval_data"):
        inherited["tasks"] = []  # The user's items would be a small share of a mean over the profile's tasks too.
    try:
        merged = merge(inherited, chosen, {"profile": inherited["profile"], "budget": []})
        settings = Settings(**{key: value for key, value in merged.items() if key not in MATRIX_KEYS})
    except ValidationError as error:
        raise InputError(f"The setting {explain(error)}") from error
    if chosen.get("budget") is None:
        return settings
    caps = {name: getattr(settings, name) for name in CAPS if name in chosen}
    return settings.model_copy(update={"budget": parse_budgets(_listed(chosen["budget"]), **caps)})
