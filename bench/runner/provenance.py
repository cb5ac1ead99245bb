"""Describe a cell for its record, with the command that repeats it, and with no path, host name or user name."""

from __future__ import annotations

import platform
import shlex
import sys
from collections.abc import Callable
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from bench.api.plugin import Plugin, summarise
from bench.common.files import without_folder
from bench.common.redaction import without_paths
from bench.models.hardware import describe_hardware
from bench.records.schema import AttackUse, DefenseUse, Provenance, Record
from bench.records.suites import SUITE
from bench.runner.cells import Cell, describe_queries
from bench.runner.chains.chain import members
from bench.runner.games.rules import Rules, rules_of
from bench.runner.settings import Settings, as_list, resolve_settings
from bench.runner.specs import format_value

_LIBRARIES = ("semiopen-bench", "torch", "transformers", "lm-eval")
_NOT_REPEATED = ("profile", "seeds", "defaults", "device", "dtype")


def blank_record(cell: Cell) -> Record:
    """Return a record with the status `failed`, and all the fields that are known before the cell runs."""
    setup, defense, attack, rules = cell.setup, cell.defense, cell.attack, rules_of(cell)
    base = setup.base.digest if setup.base else None
    conditions = cell.conditions._replace(base=base if rules.makes_copy else None)
    return Record(
        id=cell.id,
        code=cell.code,
        group=conditions.group(setup.asked if rules.scores_tasks else []),
        status="failed",
        model=setup.source.name,
        parameters=setup.shape.parameters,
        base=setup.base.name if setup.base else None,
        profile=setup.settings.profile,
        seed=cell.seed,
        dtype=setup.dtype,
        budget=cell.budget,
        suite=SUITE,
        defense=DefenseUse(**_use(defense, cell.labels[0]), paper=defense.paper, claim=defense.claim),
        attack=AttackUse(
            **_use(attack, cell.labels[1]),
            needs=sorted(need.name.lower() for need in attack.needs),
            aims=sorted(attack.aims_given(bool(setup.base))),
            black_box=attack.black_box,
            game=rules.name,
            columns=rules.columns,
        ),
        queries=[describe_queries(mix) for mix in cell.query_sets],
        metrics=dict.fromkeys(["adr", "recovered", "agreement", "kl", "perplexity", "victim_perplexity"]),
        provenance=Provenance(
            command=shlex.join(_command(rules, without_folder)),
            settings=_changed(cell.settings, without_folder),
            matrix=cell.matrix,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            versions={"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}},
            hardware=describe_hardware(setup.device),
            autocast=cell.setup.autocast,
            model_digest=setup.source.digest,
            model_revision=setup.source.revision,
            base_digest=base,
            data={**setup.scored, "calibration": setup.calibration_prose, **_inputs(cell)},
            scored_files=setup.scored_files,
            private=cell.private,
        ),
    )


def _inputs(cell: Cell) -> dict[str, str]:
    named = cell.attack.inputs()
    names = [*map("/".join, named.datasets), *(Path(file).name for file in named.files)]
    return dict(zip([*names, *(model.name for model in cell.models.values())], cell.inputs, strict=True))


def _use(plugin: Plugin, label: str) -> dict[str, Any]:
    summary = summarise(type(plugin))
    return {"name": plugin.name, "params": plugin.params, "version": plugin.version, "label": label, "summary": summary}


def local_command(cell: Cell, data_dir: str | Path | None) -> list[str] | None:
    """Return the words of the command that repeats a cell, with absolute paths, or None if it names no local file."""
    rules = rules_of(cell)
    words = _command(rules, _absolute) + (["--data-dir", _absolute(str(data_dir))] if data_dir else [])
    return None if words == _command(rules, without_folder) else words


def _absolute(text: str) -> str:
    path = Path(text).expanduser()
    return str(path.absolute()) if path.exists() else text


def _command(rules: Rules, spell_path: Callable[[str], str]) -> list[str]:
    """Return the words of the command that repeats a cell, with each local path rewritten by `spell_path`."""
    cell, settings = rules.cell, rules.cell.settings
    words = ["bench", rules.command, "--profile", settings.profile, "--seed", str(cell.seed)]
    words += ["--dtype", cell.setup.dtype, "--defense", cell.labels[0], *rules.arguments]
    modules = (sys.modules[type(plugin).__module__] for plugin in (*members(cell.defense), *members(cell.attack)))
    for file in dict.fromkeys(str(m.__file__) for m in modules if m.__name__.startswith("bench_plugin_")):
        words += ["--plugin", spell_path(file)]
    for key, value in _changed(settings, spell_path).items():
        if key in rules.flags and value:
            words += [f"--{key.replace('_', '-')}", ",".join(map(str, as_list(value)))]
        elif key == "chat_template":
            words.append("--chat-template")
        else:
            words += ["--set", f"{key}={format_value(value)}"]
    return words


def _changed(settings: Settings, spell_path: Callable[[str], str]) -> dict[str, Any]:
    """Return the settings that differ from the profile's."""
    usual = resolve_settings({"eval_data": settings.eval_data}, settings.profile)

    def recorded(key: str, value: Any) -> Any:
        if key == "judge":  # A server may name the judge by its folder.
            return without_paths(value)
        return _spelled(value, spell_path) if key in ("model", "base", "tasks", "queries", "eval_data") else value

    return {
        key: recorded(key, value)
        for key, value in settings.model_dump(exclude=set(_NOT_REPEATED)).items()
        if value != getattr(usual, key) or (key == "eval_data" and value)
    }


def _spelled(value: Any, spell_path: Callable[[str], str]) -> Any:
    if isinstance(value, list):
        return [_spelled(item, spell_path) for item in value]
    return spell_path(value) if isinstance(value, str) else value
