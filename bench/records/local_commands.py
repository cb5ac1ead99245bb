"""Stores and restores the commands that repeat records on this machine.

A record may be published, so its own command has file names without their folders. The full paths are kept in the
results folder's cache, and put back when the record is shown.
"""

import os
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from bench.common.cache_kinds import ResultsCache
from bench.common.files import DEFAULT_RESULTS
from bench.common.memo import read_cached, write_cached
from bench.records.schema import Record


def save_local_command(results: Path, id: str, words: Sequence[str]) -> None:
    """Save a cell's command, with absolute paths, in the results folder's cache."""
    with suppress(OSError):  # If it can't be saved, the record's own command is shown.
        if read_cached(path := _file(results, id), id) != [list(words)]:
            write_cached(path, id, list(words))


def with_local_commands(records: Iterable[Record], results: str | Path) -> list[Record]:
    """Return the records with commands that run from the working directory and write to this results folder."""
    folder = Path(results).expanduser().absolute()
    out = [] if folder.resolve() == DEFAULT_RESULTS.resolve() else ["--out", _from_here(str(folder))]

    def local(record: Record) -> Record:
        saved = read_cached(_file(folder, record.id), record.id)
        command = shlex.join(map(_from_here, saved[0])) if saved else record.provenance.command
        provenance = record.provenance.model_copy(update={"command": f"{command} {shlex.join(out)}".strip()})
        return record.model_copy(update={"provenance": provenance})

    return list(map(local, records))


def _file(results: Path, id: str) -> Path:
    return ResultsCache.COMMANDS.folder(results) / f"{Path(id).name}.json"


def _from_here(word: str) -> str:
    """Make an absolute path, or a comma-separated list of them, relative. Other words are returned unchanged."""
    paths = [word] if os.path.exists(word) else word.split(",")
    return ",".join(_relative(path) if os.path.isabs(path) else path for path in paths)


def _relative(path: str) -> str:
    """Return a relative path with a leading dot, so that it isn't taken for a hub id, a query mix or a flag."""
    found = os.path.relpath(path)
    return found if found.startswith(".") else f"./{found}"
