"""Reads records from folders and leaderboard entries, and checks that each file is consistent."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from bench.api.registry import Registry
from bench.common.errors import InputError
from bench.common.files import leaderboards_folder
from bench.metrics.audit import FigureCheck, audit, figure_checks, mismatches
from bench.ranking.entries import Header, claims_of, parse_header
from bench.ranking.entry_rules import rule_violations
from bench.ranking.old_formats import is_due_to_old_format, states_current_intervals, upgraded
from bench.ranking.schemes import TestedAttack, tested_by
from bench.records.schema import COPY, Record
from bench.records.seal import Damaged, parse_record, read_json, seal_broken

PUBLISHED, ENTRIES = "published", "entries"
_UNSEALED = "it has no seal, so only the figures that follow from its items were checked"


@dataclass
class Checked:
    """The records of one file and the problems found in it. The records count only if there is no problem."""

    path: Path
    records: list[Record] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    header: Header | None = None
    remarks: list[str] = field(default_factory=list)
    """Notes on what could not be checked. They don't make the file fail."""


def check_source(source: str | Path, registry: Registry) -> list[Checked]:
    """Read and check each file of a source: a file, a results folder, a leaderboards folder, or `published`."""
    path = leaderboards_folder() if source == PUBLISHED else Path(source).expanduser()
    if path.is_file():
        return [_check_file(path, registry, False)]
    if not path.is_dir():
        raise InputError(f"There is no file or folder {path}. Give a results folder, an entry, or `{PUBLISHED}`.")
    return [_check_file(file, registry, is_entry) for file, is_entry in _files_in(path)]


def _files_in(path: Path) -> list[tuple[Path, bool]]:
    """List a folder's record and entry files, each with whether it is in the subfolder `entries`."""
    laid_out = any((path / sign).exists() for sign in ("records", "cache", ENTRIES, "nightly.json"))
    records = sorted((path / "records" if laid_out else path).glob("*.json"))
    entries = sorted(file for file in (path / ENTRIES).rglob("[!.]*") if file.is_file())
    return [(file, file in entries) for file in [*records, *entries]]


def _check_file(path: Path, registry: Registry, among_entries: bool) -> Checked:
    checked = Checked(path)
    try:
        content = read_json(path, dict | list)
        if isinstance(content, dict) and isinstance(content.get("records"), list):
            _check_entry(checked, content, registry)
        elif among_entries:
            raise Damaged("it lies among the entries, and is not one that `bench submit` wrote")
        else:
            for record in content if isinstance(content, list) and content else [content]:
                _check_record(checked, record, "", registry)
    except (Damaged, InputError) as error:
        checked.problems.append(str(error))
    except OSError as error:
        checked.problems.append(f"it can't be read ({error.strerror})")
    return checked


def _check_record(checked: Checked, content: Any, prefix: str, registry: Registry) -> None:
    record = parse_record(content, "it")
    problems = [text for text in audit(record) + _recount(record, registry) if not is_due_to_old_format(record, text)]
    if seal_broken(content) or (checked.header and "seal" not in content):
        problems.append("it was changed after it was written: its seal doesn't match")
    elif "seal" not in content and _UNSEALED not in checked.remarks:
        checked.remarks.append(_UNSEALED)
    record.submitted = checked.header is not None
    checked.records.append(record)
    checked.problems += [f"{prefix.format(record)}{problem}" for problem in problems]


def _recount(record: Record, registry: Registry) -> list[str]:
    """Recompute a game's metrics from the record's evidence, and describe each mismatch.

    This is possible only if the attack is installed at the record's version.
    """
    use, plugins_of_kind = record.attack, registry.attacks
    if (
        record.status != "ok"
        or use.game == COPY
        or use.name not in plugins_of_kind.names
        or plugins_of_kind.get(use.name).version != use.version
    ):
        return []
    attack = plugins_of_kind.create(plugins_of_kind.get(use.name), use.params)
    try:
        found = game.recount(record.evidence) if (game := attack.game()) else None
    except (LookupError, ValueError):
        return ["its evidence is incomplete"]
    if not found:
        return []
    problems = mismatches(figure_checks(record, found.metrics, found.intervals))
    record.intervals = {**record.intervals, **found.intervals}  # Earlier formats computed them differently.
    return problems


def _check_entry(checked: Checked, content: dict[str, Any], registry: Registry) -> None:
    records = content.pop("records")
    header = checked.header = parse_header(content, "it")
    for record in records:
        _check_record(checked, record, "record {0.id} ({0.attack.label} against {0.defense.label}): ", registry)
    if not checked.problems:
        checked.problems += mismatches(_header_checks(header, checked.records))
    checked.problems += rule_violations(header, checked.records, registry)
    if "seal" not in content or seal_broken(content):
        checked.problems.append("its header was changed after it was written: its seal doesn't match")


def _header_checks(header: Header, records: list[Record]) -> Iterator[FigureCheck]:
    """Yield each value that an entry's header states, with the value that follows from its records."""
    yield "the list of ids", header.ids, [record.id for record in records]
    found = claims_of(records, header.format)
    yield "the number of claims", len(header.claims), len(found)
    for stated, actual in zip(header.claims, found, strict=False):
        for name, value in actual:
            if name != "interval" or states_current_intervals(header.format):
                yield f"the claim's {name} for {actual.defense}", getattr(stated, name), value


@cache
def published_records(model_digest: str = "") -> Sequence[Record]:
    """Return the valid published records of one model, or of all models if no digest is given."""
    registry, files = Registry(), _files_in(leaderboards_folder())
    found = (_check_file(file, registry, entry) for file, entry in files if model_digest.encode() in file.read_bytes())
    records = [record for checked in found if not checked.problems for record in checked.records]
    return upgraded([record for record in records if model_digest in ("", record.provenance.model_digest)])


@cache
def tested_in_published() -> set[TestedAttack]:
    """Return the attacks that break a built-in defense in the published records."""
    return tested_by(published_records())
