"""Reads datasets from the user's data folder, or else downloads them from the Hugging Face hub into the cache."""

import gzip
import hashlib
import json
import logging
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.common.cache_kinds import UserCache
from bench.common.errors import DataUnavailable, InputError, unknown_name
from bench.common.files import atomic_write
from bench.common.hashing import file_digest
from bench.common.memo import disk_cached
from bench.data.datasets import DATASETS
from bench.data.hub import Hub
from bench.data.limits import MAX_DATASET_BYTES, check_file, check_shape, measure_row, too_deep

DataRow = dict[str, Any]
log = logging.getLogger(__name__)


class DataFolder:
    """Reads datasets stored as `<name>/<split>.jsonl.gz`, with names such as `eval/piqa` or `train/alpaca`.

    Only `download` writes into the user's folder, which may be read-only. `create` allows one that isn't there yet.
    """

    def __init__(self, folder: Path | None = None, create: bool = False) -> None:
        self.folder = None if folder is None else Path(folder).expanduser()
        self._hub = Hub()
        self.used: dict[str, Path] = {}
        """The path of each dataset file found so far, keyed by its relative path in a data folder."""
        if self.folder is not None and not self.folder.is_dir() and (self.folder.exists() or not create):
            raise InputError(
                f"The data folder {self.folder} {'is a file' if self.folder.exists() else 'does not exist'}. "
                "Check --data-dir and BENCH_DATA_DIR, or make one with `bench data --download --data-dir DIR`."
            )

    def present(self, name: str, split: str) -> bool:
        """Whether the split can be read without a download."""
        return self._local(name, split) is not None

    def path(self, name: str, split: str) -> Path:
        """Return the path of the split's file, downloading it into the cache if necessary.

        Raises `DataUnavailable` only if the hub is unreachable. If the hub answers with an error, raises `HubFault`.
        """
        found = self._local(name, split) or self._fetch(name, split, _cached(name, split))
        self.used[_file(Path(), name, split).as_posix()] = found
        return found

    def rows(self, name: str, split: str) -> list[DataRow]:
        self._summary(name, split)  # This checks the file against the limits, once.
        return list(_read(self.path(name, split)))

    def digest(self, name: str, split: str) -> str:
        """Return a hash of the split's rows. The file's compression, spacing and escaping don't affect it."""
        return self._summary(name, split)["digest"]

    def count(self, name: str, split: str) -> int:
        return self._summary(name, split)["rows"]

    def partial(self, name: str, split: str) -> bool:
        """Whether this copy has fewer rows than the published split."""
        published = DATASETS[name].splits.get(split) if name in DATASETS else None
        return published is not None and self.count(name, split) < published

    def download(self, name: str, split: str) -> Path:
        """Put the split into the user's folder, or the cache if there is none. A file already there is kept."""
        cached = _cached(name, split)
        target = cached if self.folder is None else _file(self.folder, name, split)
        if target.is_file():
            return target
        if not cached.is_file():
            return self._fetch(name, split, target)
        _write(target, _read(cached))
        return target

    def _local(self, name: str, split: str) -> Path | None:
        own = [] if self.folder is None else [_file(self.folder, name, split)]
        return next((path for path in [*own, _cached(name, split)] if path.is_file()), None)

    def _summary(self, name: str, split: str) -> dict[str, Any]:
        # Parsing takes seconds and every look-up of a stored cell needs the result, so it is cached by file hash.
        path = self.path(name, split)
        return disk_cached(UserCache.ROW_DIGESTS, file_digest(path), lambda: _summarise(path))

    def _fetch(self, name: str, split: str, target: Path) -> Path:
        if name not in DATASETS:
            raise unknown_name("dataset", name, DATASETS)
        dataset = DATASETS[name]
        if split not in dataset.splits:
            raise unknown_name(f"{name} split", split, dataset.splits)
        if reason := self._hub.why_unreachable(dataset):
            raise self._unavailable(name, split, reason)
        log.info("Downloading %s (%s) from %s.", name, split, dataset.hub)
        _write(target, self._hub.rows(dataset, split))
        return target

    def _unavailable(self, name: str, split: str, reason: str) -> DataUnavailable:
        where = f"is not in {self.folder}" if self.folder else "is in no data folder"
        return DataUnavailable(
            f"{name}/{split}.jsonl.gz {where}, and {reason}. Run `bench data --download --data-dir DIR` "
            "on a machine that reaches the Hugging Face hub, then pass --data-dir DIR."
        )


def _file(root: Path, name: str, split: str) -> Path:
    return root / name / f"{split}.jsonl.gz"


def _cached(name: str, split: str) -> Path:
    return _file(UserCache.DATA.folder(), name, split)


def _read(path: Path, check_limits: bool = False) -> Iterator[DataRow]:
    fix = "Delete it and run `bench data --download`, or copy it again."
    count = 0
    try:
        if check_limits:
            check_file(path, by_lines=True, limit=MAX_DATASET_BYTES)
        with gzip.open(path, "rt", encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.isspace():
                    continue
                try:
                    row = json.loads(line)
                except ValueError:
                    row = None
                except RecursionError as error:
                    raise too_deep(f"{path}, line {number}") from error
                if not isinstance(row, dict):
                    raise InputError(f"{path}, line {number}, is not a JSON object. {fix}")
                count += 1
                if check_limits:
                    measure_row(row, f"{path}, line {number}")
                    check_shape(path, rows=count)
                yield row
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        raise InputError(f"{path} can't be read as gzipped UTF-8 text ({error}). {fix}") from error
    if not count:
        raise InputError(f"{path} has no rows. {fix}")


def _write(path: Path, rows: Iterator[DataRow]) -> None:
    try:
        with atomic_write(path) as temporary, gzip.open(temporary, "wt", compresslevel=6, encoding="utf-8") as file:
            # C4's timestamps arrive as datetimes.
            file.writelines(json.dumps(row, default=str) + "\n" for row in rows)
    except OSError as error:
        raise InputError(
            f"{path} can't be written ({error.strerror}). Choose a writable --data-dir or BENCH_CACHE_DIR with room."
        ) from error


def _summarise(path: Path) -> dict[str, Any]:
    content, count = hashlib.sha256(), 0
    for row in _read(path, check_limits=True):
        content.update(json.dumps(row, sort_keys=True).encode())
        count += 1
    return {"digest": content.hexdigest()[:16], "rows": count}
