"""The results folder: one JSON file for each record, and a cache of what cells share."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from filelock import BaseFileLock, FileLock, Timeout

from bench.common import distributed
from bench.common.cache_kinds import ResultsCache
from bench.common.errors import InputError
from bench.common.files import atomic_write
from bench.common.memo import read_cached, write_cached
from bench.records.schema import Record, records_frame
from bench.records.seal import Damaged, parse_record, read_json, record_json, seal_broken

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

ANSWERS, LOCKS = "answers", "locks"


class Store:
    def __init__(self, folder: str | Path = "results", refresh: bool = False, read_only: bool = False) -> None:
        """With `refresh`, nothing that an earlier run cached is used."""
        self.folder = Path(folder).expanduser()
        self.refresh, self._read_only = refresh, read_only
        self._known: dict[Path, Any] = {}
        self._named: set[str] = set()

    def prepare(self) -> None:
        try:
            with atomic_write(self.folder / "cache" / ".gitignore") as temporary:
                temporary.write_text("*\n")
        except OSError as error:
            raise InputError(f"Can't write to {self.folder} ({error.strerror}). Choose another --out.") from error

    def get(self, id: str) -> Record | None:
        """Return the record with this id, or None if it is missing or damaged."""
        path = self.folder / "records" / f"{id}.json"
        try:
            content = read_json(path)
            record = parse_record(content, path)
            if seal_broken(content):
                raise Damaged("its seal doesn't match")
            return record
        except FileNotFoundError:
            return None
        except (Damaged, OSError) as error:
            if id not in self._named:
                self._named.add(id)
                log.warning("%s is damaged (%s), so it is not used. Running its cell replaces it.", path, error)
            return None

    def put(self, record: Record) -> None:
        with atomic_write(self.folder / "records" / f"{record.id}.json") as temporary:
            temporary.write_text(record_json(record) + "\n", encoding="utf-8")

    def result(self, id: str, code: str) -> Record | None:
        """Return the record if its cell need not run again: it didn't fail, and the same `code` made it."""
        record = self.get(id)
        return record if record and record.code == code and record.status != "failed" else None

    def conclude(self, record: Record) -> None:
        """Store a cell's record and delete its checkpoints. A failed cell keeps them, since the cause may pass."""
        # A result is worth more than a later failure of the same code, such as running out of memory.
        if distributed.rank() == 0 and (record.status != "failed" or not self.result(record.id, record.code)):
            try:
                self.put(record)
            except OSError as error:
                raise InputError(
                    f"The record {record.id} can't be written to {self.folder} ({error.strerror}). Make room, for "
                    "which `bench cache` helps, and run the same command: it resumes from the last checkpoint."
                ) from error
        if distributed.broadcast(record.status) != "failed":  # The other ranks wait here until it is stored.
            self.drop_checkpoints(record.id)

    def drop_checkpoints(self, id: str) -> None:
        shutil.rmtree(self.checkpoints(id), ignore_errors=True)

    def ids(self) -> list[str]:
        return sorted(path.stem for path in (self.folder / "records").glob("*.json"))

    def records(self) -> list[Record]:
        """Return every record that this release can read, and log a warning for each of the others."""
        found = []
        for id in self.ids():
            try:
                found.append(self.get(id))
            except InputError as error:
                log.warning("%s", error)
        return [record for record in found if record]

    def to_frame(self, per: Literal["cell", "task"] = "cell") -> pd.DataFrame:
        """Return a DataFrame with the rows that `Record.to_frame` gives for each record."""
        return records_frame(self.records(), per)

    def some_records(self) -> list[Record]:
        if not (found := self.records()):
            raise InputError(f"{self.folder} holds no records. Run `bench run` first, or name another --out.")
        return found

    def find(self, prefix: str) -> Record:
        matches = [id for id in self.ids() if id.startswith(prefix.lower())]
        if len(matches) > 1:
            raise InputError(f"{prefix!r} starts several ids: {', '.join(matches)}. Give more of it.")
        if not matches or not (record := self.get(matches[0])):
            raise InputError(f"{self.folder} has no record {prefix!r}. `bench show` lists its records; check --out.")
        return record

    def checkpoints(self, id: str) -> Path:
        return ResultsCache.CHECKPOINTS.folder(self.folder) / id

    def begun(self) -> set[str]:
        """Return the ids of the cells that have a checkpoint."""
        return {path.parts[-3] for path in ResultsCache.CHECKPOINTS.folder(self.folder).glob("*/*/stage-*")}

    @contextmanager
    def claim(self, id: str) -> Iterator[bool]:
        """Lock a cell for the length of the block, and yield True. If another run has locked it, yield False."""
        with ExitStack() as held:
            claimed = True
            if distributed.rank() == 0:
                try:
                    held.enter_context(self.lock(id).acquire(blocking=False))
                except Timeout:
                    claimed = False
                except OSError as error:
                    raise InputError(f"Can't write to {self.folder} ({error.strerror}). Make room there.") from error
            yield distributed.broadcast(claimed)

    def lock(self, id: str) -> BaseFileLock:
        """Return the file lock that a run holds while it works on a cell."""
        return FileLock(self.folder / "cache" / LOCKS / id)

    def remember(self, kind: ResultsCache, key: str, compute: Callable[[], Any]) -> Any:
        """Return the JSON value that is cached under `key`, computing it if need be. Only rank 0 uses the disk."""
        path = kind.folder(self.folder) / f"{key}.json"
        if path not in self._known:
            found = distributed.broadcast([] if self.refresh or distributed.rank() else read_cached(path, key))
            self._known[path] = value = found[0] if found else distributed.broadcast(compute())
            if not (found or distributed.rank() or self._read_only):
                try:
                    write_cached(path, key, value)
                except OSError as error:
                    log.warning("%s can't be written (%s), so a later run computes it again.", path, error.strerror)
        return self._known[path]
