"""Finding records in folders and entries, and checking each file against itself."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.api.record import Record
from bench.errors import InputError
from bench.files import leaderboards_folder
from bench.runner.entries import Header, claims_of, parse_header
from bench.runner.record_files import Damaged, parse_record, read_json, seal_broken
from bench.scoring.audit import Claim, audit, mismatches

PUBLISHED = "published"


@dataclass
class Checked:
    """One file. Nothing in it counts unless `problems` is empty."""

    path: Path
    records: list[Record] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    header: Header | None = None


def files_of(source: str | Path) -> list[Path]:
    """The records and entries in a file, a results folder, a leaderboards folder, or `published`."""
    path = leaderboards_folder() if source == PUBLISHED else Path(source).expanduser()
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"There is no file or folder {path}. Give a results folder, an entry, or `{PUBLISHED}`.")
    inner = [folder for folder in (path / "records", path / "entries") if folder.is_dir()]
    if not inner and not any((path / sign).exists() for sign in ("cache", "nightly.json")):
        inner = [path]
    return sorted(file for folder in inner for file in folder.glob("*.json"))


def check_file(path: Path) -> Checked:
    checked = Checked(path)
    try:
        content = read_json(path)
        if isinstance(content.get("records"), list):
            _check_entry(checked, content)
        else:
            _check_record(checked, content, "")
    except (Damaged, InputError) as error:
        checked.problems.append(str(error))
    except OSError as error:
        checked.problems.append(f"it can't be read ({error.strerror})")
    return checked


def _check_record(checked: Checked, content: Any, prefix: str) -> None:
    record = parse_record(content, "it")
    problems = audit(record)
    if seal_broken(content) or (checked.header and "seal" not in content):
        problems.append("it was changed after it was written: its seal doesn't match")
    checked.records.append(record)
    checked.problems += [f"{prefix.format(record)}{problem}" for problem in problems]


def _check_entry(checked: Checked, content: dict[str, Any]) -> None:
    records = content.pop("records")
    header = checked.header = parse_header(content, "it")
    for record in records:
        _check_record(checked, record, "record {0.id} ({0.attack.label} against {0.defense.label}): ")
    if not checked.problems:
        checked.problems += mismatches(_claims(header, checked.records))
    if "seal" not in content or seal_broken(content):
        checked.problems.append("its header was changed after it was written: its seal doesn't match")


def _claims(header: Header, records: list[Record]) -> Iterator[Claim]:
    yield "the list of ids", header.ids, [record.id for record in records]
    found = claims_of(records)
    yield "the number of claims", len(header.claims), len(found)
    for stated, actual in zip(header.claims, found, strict=False):
        for name, value in actual:
            yield f"the claim's {name} for {actual.defense}", getattr(stated, name), value
