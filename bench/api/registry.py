"""Finding defenses and attacks: by entry point, and in files given with `--plugin`."""

from __future__ import annotations

import importlib.util
import inspect
import logging
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import redirect_stdout
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Generic, TypeVar, get_origin

from pydantic import ValidationError

from bench.api.plugin import Attack, Defense, Plugin
from bench.common.errors import InputError, unknown_name
from bench.common.hashing import file_digest

P = TypeVar("P", bound=Plugin)
log = logging.getLogger(__name__)
_NAME = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")


def normalise(name: str) -> str:
    """Convert a plugin's name to its canonical spelling, so that `FT_all` becomes `ft-all`."""
    return name.strip().lower().replace("_", "-")


def is_name(name: str) -> bool:
    """Return whether a plugin may have this name."""
    return bool(_NAME.fullmatch(name)) and name not in ("all", "auto")


class PluginRegistry(Generic[P]):
    """All defenses, or all attacks, by name. Each is imported on first use, so a broken one stops no other."""

    def __init__(self, kind: str, base: type[P]) -> None:
        self.kind, self.base = kind, base
        self._points: dict[str, set[Any]] = {}
        for point in entry_points(group=f"bench.{kind}s"):
            self._points.setdefault(normalise(point.name), set()).add(point)
        self._classes: dict[str, type[P]] = {}

    @property
    def names(self) -> set[str]:
        return {*self._points, *self._classes}

    def add(self, plugin: type[P]) -> None:
        """Register a plugin class that has no entry point."""
        self.check(plugin)
        if plugin.name in self._points or self._classes.get(plugin.name, plugin) is not plugin:
            raise InputError(f"There is already a {self.kind} named {plugin.name!r}. Rename {plugin.__name__}.")
        self._classes[plugin.name] = plugin

    def get(self, name: str) -> type[P]:
        """Return the plugin class of this name, importing it if necessary."""
        key = normalise(name)
        if key not in self._classes:
            if key not in self._points:
                raise unknown_name(self.kind, name, self.names)
            point, *duplicates = self._points[key]
            if duplicates:
                raise InputError(f"{point.value} and {duplicates[0].value} are both named {key!r}. Uninstall one.")
            try:
                with redirect_stdout(sys.stderr):
                    plugin = point.load()
            except Exception as error:
                raise InputError(f"The {self.kind} {key!r} ({point.value}) fails to import: {error!r}") from error
            self._classes[key] = self.check(plugin)
        return self._classes[key]

    def survey(self, names: Iterable[str] | None = None) -> tuple[list[type[P]], list[str]]:
        """Import the named plugins, or all. Return the classes, and a message for each that failed to import."""
        found: set[type[P]] = set()
        problems = []
        for name in sorted(self.names if names is None else set(map(normalise, names))):
            try:
                found.add(self.get(name))
            except InputError as error:
                problems.append(str(error))
        return sorted(found, key=lambda plugin: plugin.name), problems

    def every(self) -> list[type[P]]:
        """Return the plugins that `all` stands for: those that import and have no required parameter.

        A warning is logged for each plugin that is left out.
        """
        plugins, problems = self.survey()
        usable = [plugin for plugin in plugins if not any(f.is_required() for f in plugin.model_fields.values())]
        problems += [f"The {self.kind} {plugin.name!r} needs parameters." for plugin in plugins if plugin not in usable]
        for problem in problems:
            log.warning("%s `all` leaves it out.", problem)
        return usable

    def create(self, plugin: type[P], params: Mapping[str, Any]) -> P:
        """Instantiate a plugin with these parameters, or raise an `InputError` that names the wrong one."""
        values = {str(key): value for key, value in params.items()}
        for key, field in plugin.model_fields.items():
            is_single = key in values and not isinstance(values[key], list | tuple)
            if is_single and get_origin(field.annotation) in (list, tuple):
                values[key] = [values[key]]
        try:
            return plugin(**values)
        except ValidationError as error:  # A name is unknown only now, since the plugin's validators may rename it.
            for problem in error.errors():
                if problem["type"] == "extra_forbidden" and len(problem["loc"]) == 1:
                    wrong = str(problem["loc"][0])
                    raise unknown_name(f"{plugin.name} parameter", wrong, plugin.model_fields) from None
            raise InputError(f"In the {self.kind} {plugin.name}, {explain(error)}") from error

    def check(self, plugin: Any) -> type[P]:
        """Return `plugin` if it is a complete plugin class with a valid name, or else raise `InputError`."""
        if not (isinstance(plugin, type) and issubclass(plugin, self.base)) or inspect.isabstract(plugin):
            raise InputError(f"{plugin!r} must be a subclass of bench.{self.base.__name__} with all its methods.")
        name = getattr(plugin, "name", None)
        if not isinstance(name, str) or not is_name(name):
            raise InputError(
                f'{plugin.__name__} needs a line such as name = "my-{self.kind}": lower-case letters, digits, hyphens.'
                " `all` and `auto` are taken."
            )
        return plugin


class Registry:
    """The installed defenses and attacks, and those that the Python `files` define."""

    def __init__(self, files: Iterable[str | Path] = ()) -> None:
        self.defenses = PluginRegistry("defense", Defense)  # type: ignore[type-abstract]
        self.attacks = PluginRegistry("attack", Attack)  # type: ignore[type-abstract]
        for file in dict.fromkeys(Path(file).resolve() for file in files):
            self._load(file)

    def find(self, name: str) -> type[Plugin]:
        """Return the defense of this name, or else the attack of this name."""
        for plugins_of_kind in (self.defenses, self.attacks):
            if normalise(name) in plugins_of_kind.names:
                return plugins_of_kind.get(name)
        raise unknown_name("defense or attack", name, self.defenses.names | self.attacks.names)

    def _load(self, path: Path) -> None:
        if not path.is_file() or path.suffix != ".py":
            raise InputError(f"There is no plugin file {path}. Give --plugin a .py file.")
        spec = importlib.util.spec_from_file_location(f"bench_plugin_{path.stem}_{file_digest(path)[:8]}", path)
        assert spec is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # It may import the files beside it.
        try:
            # The usual loader is avoided, since its cached bytecode can miss an edit made within the same second.
            with redirect_stdout(sys.stderr):
                exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except Exception as error:
            raise InputError(f"The plugin file {path} fails to import: {error!r}") from error
        classes = [item for item in vars(module).values() if isinstance(item, type) and item.__module__ == spec.name]
        plugins = [item for item in classes if issubclass(item, Defense | Attack) and "name" in vars(item)]
        if not plugins:
            raise InputError(f'{path} defines no subclass of bench.Defense or bench.Attack with a name = "..." line.')
        for plugin in plugins:
            if issubclass(plugin, Defense):
                self.defenses.add(plugin)
            else:
                self.attacks.add(plugin)


def explain(error: ValidationError) -> str:
    """Turn a pydantic validation error into one sentence."""
    problems = []
    for problem in error.errors():
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
        place = ".".join(map(str, problem["loc"]))
        fault = "is missing" if problem["type"] == "missing" else f"can't be {problem['input']!r}"
        problems.append(f"{place} {fault}: {message[:1].lower()}{message[1:]}" if place else message)
    return "; ".join(problems) + "."
