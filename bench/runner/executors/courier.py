"""The run's disk, as its workers see it, and the mirror that each keeps of the results folder."""

from __future__ import annotations

import logging
import threading
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bench.common.cache_kinds import ResultsCache
from bench.records.store import ANSWERS
from bench.runner.executors.shipping import CHUNK_BYTES, download, read_chunk

log = logging.getLogger(__name__)

SYNC_SECONDS = 2.0


class Courier:
    """It reads only the cells' inputs and the results folder's cache, and writes only under `homes`."""

    def __init__(self, inputs: Collection[Path], out: Path, homes: Collection[Path]) -> None:
        self._inputs, self._out, self._homes = set(inputs), out, list(homes)

    def known(self, id: str, shared: bool) -> list[Path]:
        """The cell's checkpoints, and with `shared` what other cells have cached, from the results folder on."""
        cache = self._out / "cache"
        checkpoints = ResultsCache.CHECKPOINTS.folder(self._out).glob(f"{id}/*/*.safetensors")
        files = [*checkpoints, *(cache.glob("*/*.json") if shared else ())]
        return [file.relative_to(self._out) for file in files]

    def read(self, path: Path, offset: int) -> bytes:
        if path not in self._inputs and not path.resolve().is_relative_to((self._out / "cache").resolve()):
            raise PermissionError(f"{path.name} is none of this run's files.")
        return read_chunk(path, offset)

    def write(self, path: Path, upload: str, chunk: bytes) -> None:
        """An empty chunk ends the upload, and only then does the file appear."""
        if not any(path.resolve().is_relative_to(home.resolve()) for home in self._homes):
            raise PermissionError(f"{path.name} would lie outside this run's folders.")
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f".{path.name}.{uuid.UUID(upload).hex}.tmp")
        with temporary.open("ab") as file:
            file.write(chunk)
        if not chunk:
            temporary.replace(path)


class Mirror:
    """A folder on a worker, whose new files are copied to `there`. `call` runs a method of the courier."""

    def __init__(self, call: Callable[..., Any], here: Path, there: Path) -> None:
        self._call, self._here, self._there = call, here, there
        self._sent: dict[Path, int] = {}

    def fetch(self, places: Collection[Path]) -> None:
        for place in places:
            download(lambda *asked: self._call("read", *asked), self._there / place, self._here / place)
            self._sent[place] = (self._here / place).stat().st_mtime_ns

    def send(self) -> None:
        """Stored answers stay behind: they are large, and another worker can compute them again."""
        for file in sorted(self._here.rglob("[!.]*")):
            place = file.relative_to(self._here)
            with suppress(FileNotFoundError):
                changed = file.stat().st_mtime_ns
                if file.is_file() and not file.parent.name.startswith(ANSWERS) and self._sent.get(place) != changed:
                    self._upload(file, self._there / place)
                    self._sent[place] = changed

    def _upload(self, file: Path, target: Path) -> None:
        upload = uuid.uuid4().hex
        with file.open("rb") as source:
            while chunk := source.read(CHUNK_BYTES):
                self._call("write", target, upload, chunk)
        self._call("write", target, upload, b"")

    @contextmanager
    def kept_up(self) -> Iterator[None]:
        done = threading.Event()

        def keep_up() -> None:
            try:
                while not done.wait(SYNC_SECONDS):
                    self.send()
                self.send()
            except OSError as error:
                log.warning("Checkpoints no longer reach the results folder (%s).", error)

        thread = threading.Thread(target=keep_up, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
