"""Locking an export's folder, and writing through a temporary folder so that a failure leaves no partial export."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from bench.common.errors import InputError
from bench.common.files import check_empty

DRAFT = ".bench-export-"
LOCK = ".bench-export.lock"


@contextmanager
def reserving(folder: Path) -> Iterator[None]:
    """Lock the folder for one export. Raises `InputError` if it holds files or is locked.

    A draft that a killed export left is removed.
    """
    check_empty(folder, "--out", ignoring=(DRAFT, LOCK))
    try:
        locked = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"Another export is writing to {folder}. Give --out a new or empty folder.") from error
    except OSError as error:
        raise InputError(f"Can't write to {folder} ({error.strerror}). Give --out another folder.") from error
    with locked:
        try:
            for killed in folder.glob(f"{DRAFT}*"):
                shutil.rmtree(killed, ignore_errors=True)
            check_empty(folder, "--out", ignoring=(LOCK,))  # Another export may just have finished.
            yield
        finally:
            (folder / LOCK).unlink(missing_ok=True)


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """Make a temporary folder inside `folder` that only its owner can read, and remove it after the block."""
    try:
        with tempfile.TemporaryDirectory(prefix=DRAFT, dir=folder) as temporary:
            yield Path(temporary)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"The export can't be written to {folder} ({error}). Give --out a folder with room."
        ) from error
