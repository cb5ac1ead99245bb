"""Files that appear whole or not at all, and where the harness keeps them."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

from platformdirs import user_cache_path

from bench.common.errors import InputError


def cache_folder() -> Path:
    """Where downloads go that belong to no one results folder."""
    return Path(os.environ.get("BENCH_CACHE_DIR") or user_cache_path("semiopen-bench"))


def configs_folder() -> Path:
    return Path(str(files("bench.configs")))


def leaderboards_folder() -> Path:
    """The published records and entries, and the nightly baseline."""
    return Path(str(files("bench.leaderboards")))


def shipped(kind: str) -> dict[str, Path]:
    """The YAML files under `configs/<kind>/`, by name."""
    return {path.stem: path for path in sorted((configs_folder() / kind).glob("*.yaml"))}


def bare(path: str) -> str:
    """What a record says of text that may name a file or folder: its last name, and nothing of where it lies."""
    found = Path(path).expanduser()
    return found.resolve().name if found.exists() else path


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` if the block ends without an error.

    One that is not `durable` doesn't wait for the disk, so a power cut may damage it.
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
    """For a file that the user asked for. `fix` says what to do if it can't be written."""
    try:
        with replacing(path) as temporary:
            temporary.write_text(text, encoding="utf-8", newline="\n")
    except OSError as error:
        raise InputError(f"Can't write {path} ({error.strerror}). {fix}") from error


def check_empty(folder: Path, flag: str, ignoring: tuple[str, ...] = ()) -> None:
    """Nothing of the user's is overwritten, and no work is done for a folder that can't be written.

    Names that start with one of `ignoring` don't count.
    """
    if folder.exists() and (not folder.is_dir() or any(not p.name.startswith(ignoring) for p in folder.iterdir())):
        raise InputError(f"{folder} already holds files. Give {flag} a new or empty folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Can't create {folder} ({error.strerror}). Give {flag} another folder.") from error
