"""Checking records and entries: against themselves, against the rules, and against a rerun."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from bench.api.record import PluginUse, Record
from bench.api.registry import P, Registry, Shelf
from bench.errors import InputError
from bench.files import shipped
from bench.runner.config import as_list, read_profile
from bench.runner.entries import Header, standard_matrix
from bench.runner.events import Observer
from bench.runner.sources import Checked, check_file, files_of
from bench.runner.specs import format_spec, label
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
    found = [check_file(file) for source in as_list(sources) for file in files_of(source)]
    for checked in found:
        for record in checked.records:
            wrong = [*_mislabelled(record, record.defense, registry.defenses)]
            wrong += _mislabelled(record, record.attack, registry.attacks)
            checked.problems += [f"record {record.id}: {problem}" for problem in wrong]
        if checked.header:
            checked.problems += _gaps(checked.header, checked.records)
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


def _mislabelled(record: Record, use: PluginUse, shelf: Shelf[P]) -> Iterator[str]:
    """A weakened attack must not pass under the standard one's name. Other plugins' defaults can't be known."""
    known = use.name in shelf.names and record.profile in shipped("profiles")
    if use.label.partition(":")[0] != use.name:
        yield f"{use.name} is labelled {use.label}"
    elif known and (kind := shelf.get(use.name)).version == use.version:
        try:
            actual = label(shelf.create(kind, use.params), read_profile(record.profile)["defaults"])
        except InputError as error:
            actual = f"{format_spec(use.name, use.params)} ({error})"
        if actual != use.label:
            yield f"{use.label} was run as {actual}"


def _gaps(header: Header, records: Sequence[Record]) -> Iterator[str]:
    defenses, attacks = standard_matrix()
    of_defense = header.kind == "defense"
    pairs = [(r.defense, r.attack) if of_defense else (r.attack, r.defense) for r in records]
    if strays := {own.name for own, _ in pairs} - {header.name}:
        yield f"it is an entry for {header.name}, and holds records of {min(strays)}"
    if missing := set(attacks if of_defense else defenses) - {other.label for _, other in pairs}:
        yield f"it lacks {', '.join(sorted(missing))}"
    if failed := [record.id for record in records if record.status == "failed"]:
        yield f"the cell {failed[0]} failed"


def _rerun(
    record: Record, out: str, data_dir: str | Path | None, plugins: list[str | Path], observers: Sequence[Observer]
) -> Record:
    """From the record's fields and never its command, which could name a file of code."""
    from bench.runner.config import tidy
    from bench.runner.matrix import run

    settings = tidy(record.provenance.settings, f"the record {record.id}")
    if files := [task for task in as_list(settings.get("tasks")) if str(task).endswith((".yaml", ".yml"))]:
        raise InputError(f"The record {record.id} uses the task file {files[0]}, which can run code. Rerun it by hand.")
    settings.update(profile=record.profile, seeds=[record.seed], dtype=record.dtype)
    specs = [[{use.name: use.params}] for use in (record.defense, record.attack)]
    try:
        (again,) = run(*specs, out=out, data_dir=data_dir, plugins=plugins, observers=observers, **settings)
    except InputError as error:
        raise InputError(f"The record {record.id} can't be rerun here. {error}") from error
    return again
