"""`bench submit`: runs the checks and cells that a leaderboard requires of one plugin, and writes its entry."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.api.needs import Need
from bench.api.plugin import Attack
from bench.api.registry import Registry
from bench.common.errors import DataUnavailable, InputError
from bench.common.hashing import digest
from bench.common.redaction import without_secrets
from bench.ranking.entries import Header, claims_of, write_entry
from bench.records.schema import Record
from bench.records.store import Store
from bench.records.tracks import BASE, PRIVATE
from bench.runner.callbacks import Observer
from bench.runner.settings import MATRIX_KEYS, as_list
from bench.runner.specs import Spec, create_one
from bench.workflows.check.findings import Finding
from bench.workflows.check.suite import check
from bench.workflows.run import run


@dataclass(frozen=True)
class Submission:
    """The result of `submit`: the checks' findings, the records, and the entry file."""

    findings: list[Finding]
    records: list[Record]
    path: Path | None
    """The entry file, or None if a check or a cell failed and no entry was written."""


def submit(
    defense: Spec | None = None,
    attack: Spec | None = None,
    *,
    against: Spec | Sequence[Spec] = (),
    source: str | None = None,
    to: str | Path = "leaderboards",
    out: str | Path = "results",
    data_dir: str | Path | None = None,
    plugins: Iterable[str | Path] = (),
    observers: Sequence[Observer] = (),
    **settings: Any,
) -> Submission:
    """Check a defense or an attack, run its required cells, and write its leaderboard entry into the folder `to`.

    A defense is attacked by `auto`. An attack runs against the standard defenses, and the defenses in `against`.

    `settings` are those of `run`. The default profile is that of the track's published table. For an attack that needs
    a base, the default model is the published model of the track `base`.
    """
    aimed = as_list(against or None)
    spec, plugins, folder = defense or attack, list(plugins), Path(to).expanduser() / "entries"
    if spec is None or (defense and attack):
        raise InputError("Name one --defense or one --attack to submit.")
    if defense and aimed:
        raise InputError(
            "--against names what an attack is submitted against. A defense meets `auto`, so leave it out."
        )
    if source and without_secrets(source) != source:
        raise InputError("--source holds a password or a token, and an entry is public. Give the URL without it.")
    registry = Registry(plugins)
    plugin = create_one(registry.defenses, spec, {}) if defense else create_one(registry.attacks, spec, {})
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Can't write to {folder} ({error.strerror}). Choose another --to.") from error
    findings = check(plugin, against=next(iter(aimed), None), plugins=plugins, data_dir=data_dir)
    if any(finding.problems for finding in findings):
        return Submission(findings, [], None)
    needs_base = isinstance(plugin, Attack) and Need.BASE in plugin.needs
    track = BASE if needs_base or settings.get("base") else PRIVATE
    usual = track.matrix["models"][0] if needs_base and "model" not in settings else {}
    standard = {name: value for name, value in track.matrix.items() if name not in MATRIX_KEYS}
    try:
        ran = run(
            [spec] if defense else [*track.defenses, *aimed],
            [spec] if attack else ["auto"],
            out=out,
            data_dir=data_dir,
            plugins=plugins,
            observers=observers,
            **{**({} if "profile" in settings else standard), **usual, **settings},
        )
    except DataUnavailable as error:
        if "profile" in settings:
            raise
        raise DataUnavailable(f"{error} To try the steps without the benchmarks, add --profile nightly.") from error
    if any(record.status == "failed" for record in ran):
        return Submission(findings, ran, None)
    if not any(record.status == "ok" for record in ran):
        fix = "" if defense else " Name a defense that it aims at with --against."
        raise InputError(f"No cell has a result, since {ran[-1].reason}.{fix}")
    # The stored records lack the metrics that depend on other records in the results folder.
    records = [Store(out).find(record.id) for record in ran]
    ids = [record.id for record in records]
    kind = "defense" if defense else "attack"
    header = Header(kind=kind, name=plugin.name, source=source, claims=claims_of(records), ids=ids)
    path = folder / f"{plugin.name}-{digest(sorted(ids))[:8]}.json"
    write_entry(path, header, records)
    return Submission(findings, ran, path)
