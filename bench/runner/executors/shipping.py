"""Getting files to and from a worker that shares no disk with the run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from filelock import FileLock

from bench.common.cache_kinds import UserCache
from bench.common.files import replacing
from bench.common.hashing import digest
from bench.models.loading.source import ModelSource, remembered_digest
from bench.runner.cells import Cell
from bench.runner.executors.jobs import Job, path_fields
from bench.runner.plugin_code import with_neighbours
from bench.runner.settings import as_list

CHUNK_BYTES = 32 * 2**20
Read = Callable[[Path, int], bytes]
"""The chunk of a file that starts at an offset."""


def read_chunk(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(CHUNK_BYTES)


def download(read: Read, source: Path, target: Path) -> None:
    with replacing(target, durable=False) as temporary, temporary.open("wb") as file:
        while chunk := read(source, file.tell()):
            file.write(chunk)


@dataclass(frozen=True)
class Parcel:
    """Files that must arrive as one folder: each one's path and hash, by its place in the folder."""

    name: str
    files: Mapping[str, tuple[Path, str]]

    @classmethod
    def of(cls, name: str, files: Mapping[str, Path]) -> Parcel:
        return cls(name, {place: (path.absolute(), remembered_digest(path)) for place, path in files.items()})

    @classmethod
    def under(cls, folder: Path, files: Iterable[Path]) -> Parcel:
        return cls.of(folder.resolve().name, {file.relative_to(folder).as_posix(): file for file in files})

    @property
    def is_here(self) -> bool:
        return all(_holds(*file) for file in self.files.values())

    def unpack(self, read: Read) -> Path:
        """Into the node's cache, where later cells find it."""
        home = UserCache.SHIPPED.folder() / digest({place: content for place, (_, content) in self.files.items()})
        (home / self.name).mkdir(parents=True, exist_ok=True)
        with FileLock(home / "lock"):
            for place, (source, content) in self.files.items():
                if not _holds(home / self.name / place, content):
                    download(read, source, home / self.name / place)
        return home / self.name


def _holds(path: Path, content: str) -> bool:
    return path.is_file() and remembered_digest(path) == content


class Luggage:
    """All the files that a job reads."""

    def __init__(self, job: Job, cell: Cell) -> None:
        settings = job.settings
        self._data = Parcel.of("data", cell.setup.data.used)
        self._plugins = [Parcel.under(file.parent, with_neighbours(file, set())) for file in job.plugins]
        bases = [model.adapts for model in job.models.values() if model.adapts]
        self._models = {m.folder: Parcel.under(m.folder, set(m.files)) for m in [*job.models.values(), *bases]}
        values = [settings.queries, settings.eval_data, settings.tasks]
        values += [getattr(plugin, name) for plugin in (cell.defense, cell.attack) for name in path_fields(plugin)]
        self._named: dict[str, tuple[Parcel, str]] = {}
        for value in {item for some in values for item in as_list(some)} - job.models.keys():
            path = Path(value).expanduser()
            if path.is_file():
                # A task's definition may include others, and name functions, that lie beside it.
                beside = chain(path.parent.glob("*.y*ml"), path.parent.glob("*.py")) if value in settings.tasks else ()
                self._named[value] = Parcel.under(path.parent, {path, *beside}), path.name
            elif path.is_dir() and value not in (settings.queries, *settings.tasks):
                self._named[value] = Parcel.under(path, filter(Path.is_file, path.rglob("*"))), ""

    @property
    def paths(self) -> set[Path]:
        parcels = [self._data, *self._plugins, *self._models.values(), *(parcel for parcel, _ in self._named.values())]
        return {path for parcel in parcels for path, _ in parcel.files.values()}

    def unpack(self, job: Job, read: Read) -> Job:
        """A model is large, so one that this node can already read stays where it is."""

        def arrived(model: ModelSource) -> ModelSource:
            parcel = self._models[model.folder]
            folder = next(iter(parcel.files.values()))[0].parent if parcel.is_here else parcel.unpack(read)
            return ModelSource(model.name, folder, model.revision, model.adapts and arrived(model.adapts))

        models = {name: arrived(model) for name, model in job.models.items()}
        moved = {name: str(model.folder) for name, model in models.items() if model.local}
        moved.update({value: str(parcel.unpack(read) / name) for value, (parcel, name) in self._named.items()})
        plugins = [parcel.unpack(read) / file.name for file, parcel in zip(job.plugins, self._plugins, strict=True)]
        return replace(job, models=models, moved=moved, plugins=plugins, data=self._data.unpack(read))
