"""What is cached, and removing it. Records are no cache, and are never touched."""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from bench.data.datasets import DATASETS
from bench.errors import unknown
from bench.files import cache_folder
from bench.records.store import CHECKPOINTS, Store
from bench.runner.settings import as_list

IN_RESULTS = {
    CHECKPOINTS: "where stopped cells resume, with the served model's answers",
    "scores": "each model's results on each task",
    "measurements": "what defenses measured, such as SOLID's DD",
    "served": "the fidelity and latency of served models",
    "games": "privacy results that like defenses share",
    "shapes": "models' sizes",
}
IN_USERS_CACHE = {
    "data": "downloaded datasets",
    "shipped": "files that a Ray run sent to this machine",
    "digests": "hashes of large files",
    "row-digests": "hashes of datasets",
    "asked": "hashes of scored items",
    "query-sets": "hashes of query mixes",
    "python-text": "the prose that ships with Python",
    "wandb": "records that were fetched from W&B",
}
ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Cached:
    kind: str
    holds: str
    folder: str
    files: int
    bytes: int
    freed: int
    """Bytes that were removed just now."""


def cache(
    out: str | Path = "results", *, prune: bool = False, kinds: str | Sequence[str] = (), older_than: float = 0
) -> list[Cached]:
    """Each kind that is left. `prune` removes what killed runs left behind and none can use, and all of `kinds`.

    `older_than` spares what was written in the last so many days. A running cell's checkpoints are always spared.
    """
    store, known = Store(out), {**IN_RESULTS, **IN_USERS_CACHE}
    named = [str(kind).lower() for kind in as_list(kinds)]
    if stray := [kind for kind in named if kind not in (*known, "all")]:
        raise unknown("kind of cache", stray[0], [*known, "all"])
    found = []
    for kind, holds in known.items():
        folder = (store.folder / "cache" if kind in IN_RESULTS else cache_folder()) / kind
        before = _sizes(folder)
        if prune:
            _prune(store, folder, kind in named or "all" in named, time.time() - older_than * 86400)
        left = _sizes(folder) if prune else before
        if before:
            found.append(Cached(kind, holds, str(folder), len(left), sum(left), max(sum(before) - sum(left), 0)))
    return found


def _prune(store: Store, folder: Path, wholly: bool, before: float) -> None:
    for file in folder.rglob(".*.tmp"):
        if _written(file) < time.time() - ABANDONED_SECONDS:
            file.unlink(missing_ok=True)
    # BENCH_CACHE_DIR may be a folder in which the user has a data folder too.
    datasets = (folder / name / f"{split}.jsonl.gz" for name, known in DATASETS.items() for split in known.splits)
    for entry in datasets if folder.name == "data" else folder.glob("[!.]*"):
        is_cell = folder.name == CHECKPOINTS
        # A later cell of the same id has replaced the one that stopped.
        record = store.folder / "records" / f"{entry.name}.json"
        spent = is_cell and _written(record) > _written(entry) and (r := store.get(entry.name)) and r.status != "failed"
        if (wholly or spent) and _written(entry) <= before:
            with suppress(Timeout), store.lock(entry.name).acquire(blocking=False) if is_cell else nullcontext():
                shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink(missing_ok=True)


def _stats(path: Path) -> Iterator[tuple[int, float]]:
    for file in [path, *path.rglob("*")]:
        with suppress(FileNotFoundError):
            if file.is_file():
                yield file.stat().st_size, file.stat().st_mtime


def _sizes(folder: Path) -> list[int]:
    return [size for size, _ in _stats(folder)]


def _written(path: Path) -> float:
    return max((written for _, written in _stats(path)), default=0)
