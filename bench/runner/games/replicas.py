"""Save an attack's copy for `--save-replica`, leaving no partial files if that fails."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from bench.common.errors import InputError
from bench.records.schema import COPY, Record

if TYPE_CHECKING:
    from bench.models.inference.predictor import Predictor

log = logging.getLogger(__name__)

_FIX = "Make room, or give --save-replica a folder on another disk, and run the same command: it trains the copy again."


def save_replica(replica: Predictor, folder: Path) -> None:
    """Save the copy as a transformers checkpoint, after checking that it loads as the model that was scored.

    A failure is logged and not raised, since the cell's result is sound. `check_saved` raises it afterwards.
    """
    from bench.models.saving import LoadsDifferently, save_network, save_tokenizer
    from bench.models.shards import gather_to_rank_zero

    if not (net := gather_to_rank_zero(replica.net)):
        return
    existed, moved = folder.exists(), []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The files are staged inside the folder, because it may be a mount point, which can't be renamed.
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as staging:
            save_network(net, Path(staging))
            save_tokenizer(replica.codec, Path(staging))
            for file in sorted(Path(staging).iterdir(), key=lambda file: file.name == "config.json"):
                moved.append(file.replace(folder / file.name))
    except Exception as error:  # On a full disk, safetensors raises its own error and tokenizers a bare Exception.
        with suppress(OSError):
            for file in moved:
                file.unlink()
            if not existed:
                folder.rmdir()
        cause = getattr(error, "strerror", None) or error
        fix = "" if isinstance(error, LoadsDifferently) else f" {_FIX}"
        log.error("The copy can't be saved in %s (%s). The cell's record is kept.%s", folder, cause, fix)


def check_saved(replicas: Path, records: Iterable[Record]) -> None:
    """Raise `InputError` if a cell made a copy that is missing from the folder `replicas`."""
    if (replicas / "config.json").exists():
        return
    copied = [record.id for record in records if record.status == "ok" and record.attack.game == COPY]
    if lost := [id for id in copied if not any(replicas.glob(f"*_{id}/config.json"))]:
        raise InputError(
            f"{replicas} didn't take the copy of {', '.join(lost)}, for the reason that was logged. `bench show` has "
            f"each cell's record. Is the disk full? {_FIX}"
        )
