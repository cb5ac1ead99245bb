"""Atomic file writes, and the locations of the cache, the built-in configs and the published leaderboards."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

from platformdirs import user_cache_path

from bench.common.errors import InputError

DEFAULT_RESULTS = Path("results")
"""The results folder, unless `--out` names another."""


def cache_folder() -> Path:
    """Return the user's cache folder: `BENCH_CACHE_DIR`, or else the platform's default."""
    return Path(os.environ.get("BENCH_CACHE_DIR") or user_cache_path("semiopen-bench"))


def configs_folder() -> Path:
    return Path(str(files("bench.configs")))


def leaderboards_folder() -> Path:
    """Return the folder that holds the published records and entries, and the nightly baseline."""
    return Path(str(files("bench.leaderboards")))


def builtin_configs(kind: str) -> dict[str, Path]:
    """Return the built-in YAML files under `configs/<kind>/`, keyed by their names without the suffix."""
    return {path.stem: path for path in sorted((configs_folder() / kind).glob("*.yaml"))}


def without_folder(path: str) -> str:
    """Return the last component of a path that exists, and any other text unchanged.

    Records use this so that they don't reveal where the user keeps a file.
    """
    found = Path(path).expanduser()
    return found.resolve().name if found.exists() else path


def format_bytes(count: float) -> str:
    """Format a number of bytes as MB or GB."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[Path]:
    """Write a file atomically: yield a temporary path, and rename it to `path` if the block raises no error.

    With `durable=False` the file is not synced to disk first, so a power cut may damage it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        if durable:
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str, fix: str) -> None:
    """Write a text file atomically. A failure becomes an `InputError` whose message ends with the advice `fix`."""
    try:
        with atomic_write(path) as temporary:
            temporary.write_text(text, encoding="utf-8", newline="\n")
    except OSError as error:
        raise InputError(f"Can't write {path} ({error.strerror}). {fix}") from error


def check_empty(folder: Path, flag: str, ignoring: tuple[str, ...] = ()) -> None:
    """Create an output folder, or raise `InputError` if it already holds files or can't be created.

    `flag` is the option that the message names. Files whose names start with one of `ignoring` don't count.
    """
    if folder.exists() and (not folder.is_dir() or any(not p.name.startswith(ignoring) for p in folder.iterdir())):
        raise InputError(f"{folder} already holds files. Give {flag} a new or empty folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Can't create {folder} ({error.strerror}). Give {flag} another folder.") from error
