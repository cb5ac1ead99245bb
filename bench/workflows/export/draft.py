"""Keeping an export's folder for one process, and leaving no half of an export in it."""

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
    """Refuses a folder that holds files or that another export is using. A killed export's draft is removed."""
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
    """A temporary folder that only its owner can read. A failure leaves nothing of it behind."""
    try:
        with tempfile.TemporaryDirectory(prefix=DRAFT, dir=folder) as temporary:
            yield Path(temporary)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"The export can't be written to {folder} ({error}). Give --out a folder with room."
        ) from error
