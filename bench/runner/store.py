"""The results folder: one JSON file for each record, and a cache of what cells share."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench.api.record import Record
from bench.errors import InputError
from bench.files import replacing
from bench.hashing import digest
from bench.runner.record_files import Damaged, parse_record, read_json, record_json, seal_broken

log = logging.getLogger(__name__)


class Store:
    def __init__(self, folder: str | Path = "results", refresh: bool = False) -> None:
        """With `refresh`, nothing that an earlier run cached is used."""
        self.folder = Path(folder).expanduser()
        self._refresh = refresh
        self._known: dict[Path, Any] = {}

    def prepare(self) -> None:
        try:
            with replacing(self.folder / "cache" / ".gitignore") as temporary:
                temporary.write_text("*\n")
        except OSError as error:
            raise InputError(f"Can't write to {self.folder} ({error.strerror}). Choose another --out.") from error

    def get(self, id: str) -> Record | None:
        """None if there is no such record, or it is damaged."""
        path = self.folder / "records" / f"{id}.json"
        try:
            content = read_json(path)
            record = parse_record(content, path)
            if seal_broken(content):
                raise Damaged
            return record
        except FileNotFoundError:
            return None
        except Damaged:
            log.warning("%s is damaged, so it is not used. Running its cell again replaces it.", path)
            return None

    def put(self, record: Record) -> None:
        with replacing(self.folder / "records" / f"{record.id}.json") as temporary:
            temporary.write_text(record_json(record) + "\n", encoding="utf-8")

    def ids(self) -> list[str]:
        return sorted(path.stem for path in (self.folder / "records").glob("*.json"))

    def records(self) -> list[Record]:
        """Every record that this release can read. The others are named."""
        found = []
        for id in self.ids():
            try:
                found.append(self.get(id))
            except InputError as error:
                log.warning("%s", error)
        return [record for record in found if record]

    def find(self, prefix: str) -> Record:
        matches = [id for id in self.ids() if id.startswith(prefix.lower())]
        if len(matches) > 1:
            raise InputError(f"{prefix!r} starts several ids: {', '.join(matches)}. Give more of it.")
        if not matches or not (record := self.get(matches[0])):
            raise InputError(f"{self.folder} has no record {prefix!r}. `bench show` lists its records; check --out.")
        return record

    def remember(self, kind: str, key: str, compute: Callable[[], Any]) -> Any:
        """A JSON value, computed once for each key."""
        path = self.folder / "cache" / kind / f"{key}.json"
        if path not in self._known and not self._refresh and path.exists():
            try:
                content = json.loads(path.read_bytes())
                if content["check"] != digest(key, content["value"]):
                    raise ValueError
                self._known[path] = content["value"]
            except (ValueError, KeyError, TypeError):
                log.warning("%s is damaged, so it is computed again.", path)
        if path not in self._known:
            value = self._known[path] = compute()
            with replacing(path) as temporary:
                temporary.write_text(json.dumps({"check": digest(key, value), "value": value}))
        return self._known[path]
