"""Query sets: the samples that attacks query with and defenses calibrate on, from a dataset mix or a user's file."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from bench.common.cache_kinds import UserCache
from bench.common.errors import DataUnavailable, InputError, unknown_name
from bench.common.files import builtin_configs
from bench.common.fingerprint import harness_digest
from bench.common.hashing import digest
from bench.common.memo import disk_cached
from bench.data.datasets import DATASETS
from bench.data.folder import DataFolder
from bench.data.mixes import MixSpec, Source, read_mix
from bench.data.prompts import FORMATS
from bench.data.samples import Sample
from bench.data.texts import TEXTS, query_splits
from bench.data.user_files.notices import announce
from bench.data.user_files.reading import UserFile, read_user_file
from bench.data.user_files.tables import file_version

FILE_HELD_OUT = 1500


class Splits(NamedTuple):
    train: list[Sample]
    validation: list[Sample]
    calibration: list[Sample]


class QuerySet(ABC):
    """Disjoint training, validation and calibration samples, each list in a fixed order.

    The sources are interleaved, so any prefix of a list keeps their proportions. `needs` reads no dataset.
    """

    name: str
    own: bool
    """Whether the set holds the user's own data."""
    optional = False
    """Whether the set may be empty."""

    def train(self) -> list[Sample]:
        return _interleaved(splits.train for splits in self._splits.values())

    def validation(self) -> list[Sample]:
        return _interleaved(splits.validation for splits in self._splits.values())

    def calibration(self) -> list[Sample]:
        return _interleaved(splits.calibration for splits in self._splits.values())

    def digest(self) -> str:
        """Return a hash of the training, validation and calibration samples, in order."""
        return self._summary["digest"]

    def composition(self) -> dict[str, int]:
        """Return the number of training samples from each available source."""
        return dict(self._summary["composition"])

    def missing(self) -> list[str]:
        """Return the sources that are unavailable, or whose partial copy gives fewer samples than the mix asks for."""
        return list(self._shortfalls(self.composition()))

    @abstractmethod
    def needs(self) -> list[tuple[str, str]]:
        """Return the (dataset, split) pairs that this set reads from the data folder."""

    @abstractmethod
    def _inputs(self) -> object:
        """Return everything that determines the samples, as JSON that is quick to compute. It is the cache key."""

    @abstractmethod
    def _load(self) -> dict[str, Splits]: ...

    @abstractmethod
    def _shortfalls(self, composition: Mapping[str, int]) -> dict[str, str]:
        """Describe what each incomplete source lacks. Raises `DataUnavailable` if this set must be complete."""

    @cached_property
    def _splits(self) -> dict[str, Splits]:
        splits = self._load()
        self._shortfalls({name: len(own.train) for name, own in splits.items()})
        return splits

    @cached_property
    def _summary(self) -> dict[str, Any]:
        # Building the samples takes seconds, and every store look-up needs their hash.
        summary = disk_cached(UserCache.QUERY_SETS, digest(self._inputs(), harness_digest("data")), self._summarise)
        self._shortfalls(summary["composition"])
        return summary

    def _summarise(self) -> dict[str, Any]:
        lists = (self.train(), self.validation(), self.calibration())
        return {
            "digest": digest([hashlib.sha256(b"".join(map(_hash, samples))).hexdigest() for samples in lists]),
            "composition": {name: len(splits.train) for name, splits in self._splits.items()},
        }


class MixQueries(QuerySet):
    """A query set drawn from the datasets of a mix. With `strict`, an incomplete source is an error."""

    def __init__(self, name: str, mix: MixSpec, data: DataFolder, strict: bool) -> None:
        self.name, self.optional = name, mix.optional
        self.own = any(dataset not in DATASETS for dataset, _ in _needs(mix))
        self._mix, self._data, self._strict = mix, data, strict

    def needs(self) -> list[tuple[str, str]]:
        return _needs(self._mix)

    @cached_property
    def _found(self) -> dict[str, Source]:
        found: dict[str, Source] = {}
        for name, source in self._mix.sources.items():
            if source.instead_of in found:
                continue
            try:
                if source.dataset not in TEXTS:
                    self._data.path(source.dataset, source.split)
                found[name] = source
            except DataUnavailable:
                if source.required or self._strict:
                    raise
        return found

    def _inputs(self) -> object:
        return [(name, source.model_dump(), self._source_digest(source)) for name, source in self._found.items()]

    def _source_digest(self, source: Source) -> str:
        if source.dataset in TEXTS:
            return digest([[(s.prompt, s.answer) for s in split] for split in query_splits(source.dataset)])
        return self._data.digest(source.dataset, source.split)

    def _load(self) -> dict[str, Splits]:
        seen: set[bytes] = set()
        splits = {name: self._draw(source, seen) for name, source in self._found.items()}
        if not self.optional and not any(own.validation for own in splits.values()):
            raise DataUnavailable(
                f"The data at hand is too little to split the mix {self.name} three ways. It needs "
                f"{', '.join(dataset for dataset, _ in self.needs())}: run `bench data --download --data-dir DIR`."
            )
        return splits

    def _draw(self, source: Source, seen: set[bytes]) -> Splits:
        if source.dataset in TEXTS:
            train, *held = query_splits(source.dataset)
            return Splits(train[: source.train], *held)
        samples = []
        for number, row in enumerate(self._data.rows(source.dataset, source.split), 1):
            try:
                samples.append(FORMATS[source.format](row))
            except (LookupError, AttributeError, TypeError, ValueError) as error:
                raise InputError(
                    f"Row {number} of {self._data.path(source.dataset, source.split)} doesn't fit the format "
                    f"{source.format!r} ({error!r}). Check the mix's `format`, or download the file again."
                ) from error
        return _split(samples, source.held_out, source.train, seen)

    def _shortfalls(self, composition: Mapping[str, int]) -> dict[str, str]:
        shortfalls = {}
        for name, source in self._mix.sources.items():
            if source.instead_of in composition:
                continue
            if name not in composition:
                shortfalls[name] = "is absent"
            elif self._is_short(source, composition[name]):
                wanted = f"{source.train:,}" if source.train else "the published number"
                shortfalls[name] = f"gives {composition[name]:,} samples, not {wanted}"
        if shortfalls and self._strict:
            raise DataUnavailable(
                f"The mix {self.name} must be complete, but {'; '.join(map(' '.join, shortfalls.items()))}. "
                "Remove the partial copy from the data folder and run `bench data --download --data-dir DIR`."
            )
        return shortfalls

    def _is_short(self, source: Source, drawn: int) -> bool:
        # The SOLID paper's Table 6 asks for 100k of MMLU's 99,842 rows, so a complete copy never counts as short.
        published = source.dataset in DATASETS
        if source.train is None:
            return published and self._data.partial(source.dataset, source.split)
        return drawn < source.train and (not published or self._data.partial(source.dataset, source.split))


class FileQueries(QuerySet):
    """A query set read from a user's file of samples."""

    own = True

    def __init__(self, path: Path, columns: str | None = None) -> None:
        self.name = path.name
        self._path, self._columns = path, columns
        # The notice is logged here and cached on disk, since a run whose cells are all stored never reads the samples.
        key = digest(self._inputs(), harness_digest("data"))
        announce(path, disk_cached(UserCache.FILE_NOTICES, key, lambda: self._file.notice))

    @cached_property
    def _file(self) -> UserFile:
        return read_user_file(self._path, self._columns)

    def needs(self) -> list[tuple[str, str]]:
        return []

    def _inputs(self) -> object:
        return self.name, file_version(self._path), self._columns

    def _load(self) -> dict[str, Splits]:
        splits = _split((row.sample for row in self._file.rows), FILE_HELD_OUT, None, set())
        if not splits.validation:
            raise InputError(
                f"{self._path} has fewer than 3 different samples, too few to split into training, validation "
                "and calibration. Add more."
            )
        return {self.name: splits}

    def _shortfalls(self, composition: Mapping[str, int]) -> dict[str, str]:
        return {}


def open_queries(spec: str, data: DataFolder, strict: bool = False, columns: str | None = None) -> QuerySet:
    """Open a query set from a built-in mix's name, a mix's YAML file, or a file of samples.

    With `strict`, a mix that lacks some of its data is an error.
    """
    mixes = builtin_configs("mixes")
    name = spec.lower().replace("_", "-")
    if name in mixes:
        return MixQueries(name, read_mix(mixes[name]), data, strict)
    path = Path(spec).expanduser()
    if not path.is_file():
        if path.suffix or len(path.parts) > 1 or path.exists():
            raise InputError(f"There is no file {path}. Give --queries a file of samples, a mix file, or a mix's name.")
        raise unknown_name("query mix or file", spec, mixes)
    if path.suffix.lower() in (".yaml", ".yml"):
        return MixQueries(path.name, read_mix(path), data, strict)
    return FileQueries(path, columns)


def _needs(mix: MixSpec) -> list[tuple[str, str]]:
    return [(source.dataset, source.split) for source in mix.sources.values() if source.dataset not in TEXTS]


def _split(samples: Iterable[Sample], held_out: int, train: int | None, seen: set[bytes]) -> Splits:
    """Split samples three ways, dropping those that have no answer, are duplicates, or are already in `seen`.

    Samples are ordered by their hashes, so the order of the rows doesn't matter. The held-out samples come first, so
    mixes that differ only in size share them. Validation and calibration take at most a tenth each.
    """
    by_hash = {_hash(sample): sample for sample in samples if sample.answer}
    order = [by_hash[key] for key in sorted(by_hash.keys() - seen)]
    seen.update(by_hash)
    held = min(held_out, max(len(order) // 10, 1)) if len(order) >= 3 else 0
    return Splits(order[2 * held :][:train], order[:held], order[held : 2 * held])


def _interleaved(lists: Iterable[list[Sample]]) -> list[Sample]:
    """Merge the lists so that each one's samples are spread evenly through the result."""
    placed = [((i + 0.5) / len(samples), sample) for samples in lists for i, sample in enumerate(samples)]
    return [sample for _, sample in sorted(placed, key=lambda pair: pair[0])]


def _hash(sample: Sample) -> bytes:
    return hashlib.sha256(json.dumps([sample.prompt, sample.answer, sample.messages]).encode()).digest()
