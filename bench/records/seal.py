"""Reads and writes records as JSON. Each has a seal, a hash of its other fields, which reveals damage or an edit."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from bench.common.errors import InputError
from bench.common.hashing import digest
from bench.records.schema import SCHEMA, Record

Model = TypeVar("Model", bound=BaseModel)
MAX_BYTES = 100_000_000
"""The largest record or leaderboard entry that is read. A record of all the paper's benchmarks takes a few MB."""


class Damaged(ValueError):
    """Raised when a file is not a well-formed record, leaderboard entry or baseline."""


def read_json(path: Path, kind: Any = dict) -> Any:
    if path.stat().st_size > MAX_BYTES:
        raise Damaged(f"it is over the limit of {MAX_BYTES:,} bytes")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise Damaged("it is not JSON") from error
    if not isinstance(content, kind):
        raise Damaged("it is not a JSON object")
    return content


def refuse_newer_format(found: object, known: int, where: object) -> None:
    """Raise `InputError` if a file's format number is newer than the newest `known` one."""
    if isinstance(found, int) and found > known:
        raise InputError(f"{where} has format {found}, and this release reads up to {known}. Upgrade semiopen-bench.")


def sealed(content: dict[str, Any]) -> dict[str, Any]:
    """Return the content with the field `seal` set to a hash of its other fields."""
    rest = {key: value for key, value in content.items() if key != "seal"}
    # Tools that reformat JSON may write 1.0 as 1.
    return {**rest, "seal": digest(json.loads(json.dumps(rest), parse_int=float))}


def seal_broken(content: dict[str, Any]) -> bool:
    """Whether the content has a seal that doesn't match. The output of `--json` has no seal, and passes."""
    return "seal" in content and sealed(content)["seal"] != content["seal"]


def record_json(record: Record) -> str:
    return json.dumps(sealed(record.model_dump(mode="json")), separators=(",", ":"))


def parse_record(content: Any, where: object) -> Record:
    """Validate parsed JSON as a `Record`, without checking its seal."""
    if not isinstance(content, dict) or "schema" not in content:
        raise Damaged("it is no record")
    refuse_newer_format(content["schema"], SCHEMA, where)
    return validated(Record, content)


def validated(model: type[Model], content: dict[str, Any]) -> Model:
    """Validate parsed JSON as this pydantic model, raising `Damaged` with the name of the first bad field."""
    try:
        return model.model_validate(content)
    except ValidationError as error:
        raise Damaged(f"its {'.'.join(map(str, error.errors()[0]['loc']))} is missing or malformed") from error
