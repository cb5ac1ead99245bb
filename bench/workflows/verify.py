"""Checking records and leaderboard entries: against themselves, against the rules, and against a rerun."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from bench.api.registry import Registry
from bench.common.errors import InputError
from bench.metrics.drift import cell_mismatch, disagreements
from bench.ranking.collect import Checked, check_source
from bench.ranking.old_formats import has_current_keys, has_current_size, upgraded
from bench.records.schema import CUSTOMIZE, Record
from bench.runner.callbacks import Observer
from bench.runner.settings import as_list, normalise_settings, resolve_settings, upgraded_settings
from bench.workflows.data import customizations
from bench.workflows.run import run

log = logging.getLogger(__name__)

MORE_SEEDS = 2


def verify(
    sources: str | Path | Sequence[str | Path] = "leaderboards",
    *,
    rerun: bool | Sequence[str] = False,
    data_dir: str | Path | None = None,
    plugins: Iterable[str | Path] = (),
    observers: Sequence[Observer] = (),
) -> list[Checked]:
    """Check records and leaderboard entries, and return each file with its problems.

    `rerun` runs cells again: all of them if it is True, or else those whose ids start with one of its prefixes.
    """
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
                    problems = _disagreements(record, partial(_rerun, record, folder, data_dir, plugins, observers))
                    checked.problems += [f"record {record.id}, rerun: {text}" for text in problems]
    return found


def _disagreements(record: Record, rerun: Callable[[int], Record]) -> list[str]:
    """Rerun the record's cell, and describe each figure that differs by more than hardware can explain.

    Another processor rounds differently, and training can amplify that as much as a change of seed. So where figures
    disagree, further seeds show how far this cell's figures move by chance.
    """
    again = rerun(record.seed)
    record = upgraded([record, again])[0]
    if not has_current_size(record):
        record = record.model_copy(deep=True)
        record.price.pop("secured_megabytes", None)
    if problem := cell_mismatch(record, again):
        return [problem]
    is_repeatable = has_current_keys(record) and not record.cost.steps
    if not (found := list(disagreements(record, [again]))) or is_repeatable:
        return found
    log.info("The figures of %s differ here. Running %d more seeds, to see how far they vary.", record.id, MORE_SEEDS)
    return list(disagreements(record, [again, *(rerun(record.seed + 1 + step) for step in range(MORE_SEEDS))]))


def _rerun(
    record: Record,
    out: str,
    data_dir: str | Path | None,
    plugins: list[str | Path],
    observers: Sequence[Observer],
    seed: int,
) -> Record:
    """Run a cell again from its record's fields. It never uses the command, which could name a file of code."""
    where = f"the record {record.id}"
    settings = normalise_settings(upgraded_settings(record.provenance.settings, where), where)
    if files := [
        task for task in resolve_settings(settings, record.profile).tasks if Path(task).suffix or Path(task).is_file()
    ]:
        raise InputError(f"The record {record.id} uses the task file {files[0]}, which can run code. Rerun it by hand.")
    settings.update(profile=record.profile, seeds=[seed], dtype=record.dtype, check_fit=False)
    settings["autocast"] = record.provenance.autocast
    attack = customizations((), record.attack.params)[0] if record.attack.game == CUSTOMIZE else None
    specs = [{record.defense.name: record.defense.params}], [attack or {record.attack.name: record.attack.params}]
    try:
        (again,) = run(*specs, out=out, data_dir=data_dir, plugins=plugins, observers=observers, **settings)
    except InputError as error:
        raise InputError(f"The record {record.id} can't be rerun here. {error}") from error
    return again
