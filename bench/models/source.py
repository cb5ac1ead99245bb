"""Finding a model's files and hashing them, without loading anything."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bench.errors import DataUnavailable, InputError
from bench.hashing import digest, file_digest
from bench.memo import remembered

_FILES = ["*.safetensors", "*.json", "*.model", "*.jinja", "merges.txt", "vocab.txt"]
_PICKLED = ["pytorch_model*.bin", "adapter_model.bin"]


@dataclass(frozen=True)
class ModelSource:
    name: str
    """The hub id, or the folder's own name: never a path, since it goes into records."""
    folder: Path
    revision: str | None
    """The hub's commit; None for a local folder."""
    adapts: ModelSource | None = None
    """The base, if this is a PEFT adapter."""

    @property
    def local(self) -> bool:
        return self.revision is None

    @property
    def described(self) -> Path:
        """The folder that holds the architecture."""
        return (self.adapts or self).folder

    @property
    def files(self) -> list[Path]:
        """The weights, the configuration and the tokenizer."""
        patterns = _FILES if any(self.folder.glob("*.safetensors")) else _FILES + _PICKLED
        return [path for pattern in patterns for path in self.folder.glob(pattern)]

    @cached_property
    def digest(self) -> str:
        files = {path.name: remembered_digest(path) for path in self.files}
        return digest(files, self.adapts and self.adapts.digest)


def find_model(name: str, download: bool = True) -> ModelSource:
    """The model in the folder `name`, or else the hub's, which is downloaded once."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        name, revision = folder.resolve().name, None
    elif folder.exists() or folder.is_absolute() or name.startswith(".") or name.count("/") > 1:
        raise InputError(f"There is no model folder {name}. Give the folder that holds config.json, or a hub id.")
    else:
        if not download and _cached(name) is None:
            raise DataUnavailable(f"{name} has not been downloaded.")
        folder = _download(name)
        revision = folder.name
    if (folder / "adapter_config.json").exists():
        return ModelSource(name, folder, revision, _base_of(folder, download))
    if not (folder / "config.json").exists() or not _has_weights(folder):
        raise InputError(f"{name} lacks config.json or its weights. Save the model with save_pretrained().")
    return ModelSource(name, folder, revision)


def base_name(adapter: Path) -> str:
    config = adapter / "adapter_config.json"
    try:
        return str(json.loads(config.read_text(encoding="utf-8-sig"))["base_model_name_or_path"])
    except (ValueError, KeyError) as error:
        raise InputError(f"Set base_model_name_or_path in {config} to the adapter's base model. {error}") from error


def _base_of(adapter: Path, download: bool) -> ModelSource:
    name = base_name(adapter)
    try:
        return find_model(name, download)
    except InputError as error:
        raise type(error)(f"{error} It is the base_model_name_or_path of {adapter / 'adapter_config.json'}.") from error


def _has_weights(folder: Path) -> bool:
    for index in folder.glob("model.safetensors.index.json"):
        try:
            return all((folder / shard).exists() for shard in json.loads(index.read_bytes())["weight_map"].values())
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{index} is damaged. Copy or save the model again.") from error
    return any(any(folder.glob(pattern)) for pattern in ["*.safetensors", *_PICKLED])


def _fetch(name: str, patterns: list[str], cached: bool = False) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"], local_files_only=cached))


def _cached(name: str) -> Path | None:
    with suppress(OSError, ValueError):
        folder = _fetch(name, _FILES, cached=True)
        if _has_weights(folder) and any(folder.glob("tokenizer*")):
            return folder
    return None


def _download(name: str) -> Path:
    from huggingface_hub import errors

    try:
        folder = _cached(name) or _fetch(name, _FILES)
        return folder if _has_weights(folder) else _fetch(name, _PICKLED)
    except errors.GatedRepoError as error:
        raise InputError(f"{name} is gated. Accept its licence on huggingface.co, then run `hf auth login`.") from error
    except Exception as error:  # The hub's client raises its HTTP library's errors as well as its own.
        raise InputError(
            f"{name} is no folder here, and the hub didn't supply it ({type(error).__name__}). "
            "Check the name and the network, or give --model a folder."
        ) from error


def remembered_digest(path: Path) -> str:
    """Hashing gigabytes on every look-up would be slow, so the hash of a large file is kept until it is touched."""
    stat = path.stat()
    if stat.st_size < 2**24:
        return file_digest(path)
    state = digest(str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return remembered("digests", state, lambda: file_digest(path))
