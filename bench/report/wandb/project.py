"""Uploads stored records to a W&B project, and downloads them from one."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from bench.common.cache_kinds import UserCache
from bench.common.errors import InputError
from bench.common.hashing import digest
from bench.records.schema import Record
from bench.records.store import Store
from bench.report.wandb import cells
from bench.report.wandb.destination import require_login, required_destination, wandb_errors

log = logging.getLogger(__name__)

PREFIX = "wandb:"


def sync(
    out: str | Path = "results", *, mode: Literal["online", "offline"] = "online", private: bool = False
) -> list[Record]:
    """Log a W&B run for each stored record that the project lacks, and return those records.

    Records of a local model or the user's own data go online only with `private`.
    """
    records = Store(out).some_records()
    destination = required_destination(out, mode, "Uploading")
    if mode == "offline":
        new = [record for record in records if not cells.offline_receipt(destination, record).exists()]
    else:
        with wandb_errors("list the project's runs"):
            path = "/".join(filter(None, [destination.entity, destination.project]))
            there = {run.config.get(cells.KEY) for run in _cell_runs(path, may_be_new=True)}
        new = [record for record in records if cells.record_key(record) not in there]
        if not private and (own := [record for record in new if record.provenance.private]):
            log.warning("%d records are of your own model or data, and stay here. --private uploads them.", len(own))
            new = [record for record in new if not record.provenance.private]
    for record in new:
        with wandb_errors(f"take the record {record.id}"):
            labels = (record.defense.label, record.attack.label)
            run = cells.start_cell(destination, labels, record.budget, record.seed, record.provenance.matrix)
            for point in record.curve:
                cells.log_point(run, point)
            cells.finish_cell(destination, run, record)
    return new


def fetch_records(project: str) -> list[Path]:
    """Download the records of `ENTITY/PROJECT` or `PROJECT`, and return their files, which `leaderboard` can read."""
    require_login(f"Reading the W&B project {project}")
    with wandb_errors(f"supply the records of {project}"):
        return [
            Path(artifact.get_entry(cells.FILE).download(root=str(UserCache.WANDB.folder() / digest(artifact.digest))))
            for run in _cell_runs(project, may_be_new=False)
            for artifact in run.logged_artifacts()
            if artifact.type == cells.ARTIFACT
        ]


def fetch_sources(sources: Iterable[str]) -> list[str | Path]:
    """Return the sources with each `wandb:PROJECT` replaced by the files of its downloaded records."""
    found: list[str | Path] = []
    for source in sources:
        found += fetch_records(source.removeprefix(PREFIX)) if source.startswith(PREFIX) else [source]
    return found


def _cell_runs(project: str, may_be_new: bool) -> Iterator[Any]:
    import wandb

    try:
        yield from wandb.Api().runs(project, filters={"jobType": cells.JOB}, per_page=200, lazy=False)
    except ValueError as error:
        if "Could not find project" not in str(error):
            raise
        if not may_be_new:
            raise InputError(f"W&B has no project {project} that you can read. Write wandb:ENTITY/PROJECT.") from error
