"""Checking records and entries: against themselves, against the rules, and against a rerun."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from bench.api.record import CUSTOMIZE, Record
from bench.api.registry import Registry
from bench.errors import InputError
from bench.runner.config import as_list, settle, tidy
from bench.runner.customization import Customization
from bench.runner.events import Observer
from bench.runner.matrix import run
from bench.runner.sources import Checked, check_source
from bench.scoring.drift import disagreements


def verify(
    sources: str | Path | Sequence[str | Path] = "leaderboards",
    *,
    rerun: bool | Sequence[str] = False,
    data_dir: str | Path | None = None,
    plugins: Iterable[str | Path] = (),
    observers: Sequence[Observer] = (),
) -> list[Checked]:
    """Each file with its problems. `rerun` runs every cell again, or those whose ids start as it says."""
    plugins = list(plugins)
    registry = Registry(plugins)
    found = [checked for source in as_list(sources) for checked in check_source(source, registry)]
    if not found:
        where = ", ".join(map(str, as_list(sources)))
        raise InputError(f"There is no entry or record in {where}. Name a results folder, or run `bench submit` first.")
    prefixes = [""] if rerun is True else as_list(rerun or None)
    for prefix in prefixes:
        if prefix and not any(record.id.startswith(prefix) for checked in found for record in checked.records):
            raise InputError(f"No record here has an id that starts with {prefix!r}. Check --cell.")
    with tempfile.TemporaryDirectory() as folder:
        for checked in (checked for checked in found if not checked.problems):
            for record in checked.records:
                if record.id.startswith(tuple(prefixes)):
                    again = _rerun(record, folder, data_dir, plugins, observers)
                    checked.problems += [f"record {record.id}, rerun: {text}" for text in disagreements(record, again)]
    return found


def _rerun(
    record: Record, out: str, data_dir: str | Path | None, plugins: list[str | Path], observers: Sequence[Observer]
) -> Record:
    """From the record's fields and never its command, which could name a file of code."""
    if "settings" not in record.provenance.model_fields_set:
        raise InputError(f"The record {record.id} doesn't hold its settings. Rerun it by the command in `bench show`.")
    settings = tidy(record.provenance.settings, f"the record {record.id}")
    if files := [task for task in settle(settings, record.profile).tasks if Path(task).suffix or Path(task).is_file()]:
        raise InputError(f"The record {record.id} uses the task file {files[0]}, which can run code. Rerun it by hand.")
    settings.update(profile=record.profile, seeds=[record.seed], dtype=record.dtype, check_fit=False)
    attack = Customization(**record.attack.params) if record.attack.game == CUSTOMIZE else None
    specs = [{record.defense.name: record.defense.params}], [attack or {record.attack.name: record.attack.params}]
    try:
        (again,) = run(*specs, out=out, data_dir=data_dir, plugins=plugins, observers=observers, **settings)
    except InputError as error:
        raise InputError(f"The record {record.id} can't be rerun here. {error}") from error
    return again
