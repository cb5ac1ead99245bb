"""Records as JSON. Each carries a seal, a hash of the rest, so that damage or an edit shows."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from bench.common.errors import InputError
from bench.common.hashing import digest
from bench.records.schema import SCHEMA, Record

MAX_BYTES = 100_000_000
"""Of a record or an entry. A record with every item of the paper's benchmarks has a few million."""


class Damaged(ValueError):
    """Not what the harness wrote."""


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


def refuse_later(found: object, known: int, where: object) -> None:
    if isinstance(found, int) and found > known:
        raise InputError(f"{where} has format {found}, and this release reads up to {known}. Upgrade semiopen-bench.")


def sealed(content: dict[str, Any]) -> dict[str, Any]:
    rest = {key: value for key, value in content.items() if key != "seal"}
    # Tools that reformat JSON may write 1.0 as 1.
    return {**rest, "seal": digest(json.loads(json.dumps(rest), parse_int=float))}


def seal_broken(content: dict[str, Any]) -> bool:
    """The output of `--json` has no seal, and so none that is broken."""
    return "seal" in content and sealed(content)["seal"] != content["seal"]


def record_json(record: Record) -> str:
    return json.dumps(sealed(record.model_dump(mode="json")), separators=(",", ":"))


def parse_record(content: Any, where: object) -> Record:
    """It doesn't look at the seal."""
    if not isinstance(content, dict) or "schema" not in content:
        raise Damaged("it is no record")
    refuse_later(content["schema"], SCHEMA, where)
    try:
        return Record.model_validate(content)
    except ValidationError as error:
        raise Damaged(f"its {'.'.join(map(str, error.errors()[0]['loc']))} is missing or malformed") from error
