"""Reads and writes leaderboard entries: submitted files with a plugin's records and a summary of their results."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from bench.common.files import write_text
from bench.ranking.old_formats import as_submitted
from bench.ranking.tables import tables
from bench.records.schema import Interval, Record
from bench.records.seal import record_json, refuse_newer_format, sealed, validated

FORMAT = 3


class Claim(BaseModel):
    """The strongest attack on a defense among an entry's records, stated for the reviewer of the pull request."""

    defense: str
    attack: str
    recovered: float
    """The share recovered, in the metric by which the records' track is judged."""
    interval: Interval | None


class Header(BaseModel):
    """All the fields of an entry except its records."""

    model_config = ConfigDict(extra="forbid")

    format: Literal[1, 2, 3] = 3
    kind: Literal["defense", "attack"]
    name: str
    source: str | None
    """Where to get the plugin, as an argument for `pip install`. The harness never installs it."""
    claims: list[Claim]
    ids: list[str]


def claims_of(records: Sequence[Record], format: int = FORMAT) -> list[Claim]:
    """Return the strongest attack on each defense in the records, by the rules of this entry format."""
    found = [
        Claim(defense=row.defense, attack=best.attack, recovered=best.figure, interval=best.figure_interval)
        for board in tables(as_submitted(records, format))
        for row in board.rows
        if (best := row.strongest)
    ]
    return sorted(found, key=lambda claim: claim.defense)


def write_entry(path: Path, header: Header, records: Sequence[Record]) -> None:
    """Write an entry as JSON, with the header indented for a reviewer and each record on one line."""
    opening = json.dumps(sealed(header.model_dump(mode="json")), indent=2).removesuffix("\n}")
    lines = ",\n".join(f"    {record_json(record)}" for record in records)
    write_text(path, f'{opening},\n  "records": [\n{lines}\n  ]\n}}\n', "Choose another --to; no cell is lost.")


def parse_header(content: dict[str, Any], where: object) -> Header:
    refuse_newer_format(content.get("format"), FORMAT, where)
    return validated(Header, {key: value for key, value in content.items() if key != "seal"})
