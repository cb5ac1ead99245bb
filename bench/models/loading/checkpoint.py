"""Inspects a checkpoint's files without loading the model."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

from bench.common.errors import InputError

ADAPTER_CONFIG = "adapter_config.json"
INDEX = "model.safetensors.index.json"
_PICKLED_INDEX = "pytorch_model.bin.index.json"
PICKLED = ["pytorch_model*.bin", _PICKLED_INDEX, "adapter_model.bin"]
_LFS_POINTER = b"version https://git-lfs"
_SETTINGS = [
    "config.json",
    ADAPTER_CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.[0-9]*.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
]
VOCABULARIES = ["*.model", "vocab.json", "vocab.txt", "merges.txt", "tekken.json", "emoji.json"]
"""Tokenizers' vocabulary files. transformers always downloads them, but needs them only without tokenizer.json."""
BESIDE_WEIGHTS = _SETTINGS + VOCABULARIES


class Stored(NamedTuple):
    """The file, shape and dtype of one tensor in a checkpoint."""

    file: Path
    shape: tuple[int, ...]
    dtype: str
    """The dtype's name in safetensors, such as `BF16`."""


def read_settings(path: Path) -> dict[str, Any]:
    """Read one of a model's JSON files. Return an empty dict if the file doesn't exist."""
    if not path.is_file():
        return {}
    _refuse_pointer(path)
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Copy or save the model again.") from error


def weight_files(folder: Path) -> list[Path]:
    """Return the weight files that transformers or peft would read. A shard that the index names may not exist."""
    if (folder / ADAPTER_CONFIG).exists():
        return [*folder.glob("adapter_model.safetensors"), *folder.glob("adapter_model.bin")][:1]
    shards = list(folder.glob("pytorch_model.bin")) or sorted(folder.glob("pytorch_model*.bin"))
    if (folder / INDEX).exists():
        try:
            shards = sorted({folder / shard for shard in read_settings(folder / INDEX)["weight_map"].values()})
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{folder / INDEX} is damaged. Copy or save the model again.") from error
    return list(folder.glob("model.safetensors")) or shards


def loaded_files(folder: Path) -> list[Path]:
    """Return the files that loading reads: the weights in one format, the configuration and the tokenizer."""
    weights = weight_files(folder)
    sharded = weights and weights[0].stem not in ("model", "pytorch_model", "adapter_model")
    index = [INDEX if weights[0].suffix == ".safetensors" else _PICKLED_INDEX] if sharded else []
    return [*weights, *(path for pattern in index + BESIDE_WEIGHTS for path in folder.glob(pattern))]


def has_weights(folder: Path) -> bool:
    files = weight_files(folder)
    return bool(files) and all(file.exists() for file in files)


def refuse_pointers(folder: Path) -> None:
    """Raise `InputError` if a file that loading needs is a Git LFS pointer. Other files may be left unfetched."""
    patterns = _SETTINGS if (folder / "tokenizer.json").exists() else BESIDE_WEIGHTS
    for path in [
        *weight_files(folder),
        *(path for pattern in [*patterns, "*.index.json"] for path in folder.glob(pattern)),
    ]:
        _refuse_pointer(path)


def _refuse_pointer(path: Path) -> None:
    if path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(_LFS_POINTER):
        raise InputError(
            f"{path.name} is a Git LFS pointer, not the file itself. Run `git lfs install` and `git lfs pull` in "
            f"{path.parent}, or fetch the model with `hf download`."
        )


def stored_tensors(folder: Path, name: str) -> dict[str, Stored]:
    """List a checkpoint's tensors from its safetensors headers. `name` is the model's name, for error messages."""
    from safetensors import SafetensorError, safe_open

    found = {}
    for file in (file for file in weight_files(folder) if file.suffix == ".safetensors"):
        try:
            with safe_open(file, "pt") as opened:
                for key in opened.keys():  # noqa: SIM118  It is no mapping.
                    header = opened.get_slice(key)
                    found[key] = Stored(file, tuple(header.get_shape()), header.get_dtype())
        except (SafetensorError, OSError) as error:
            raise damaged(name, error) from error
    return found


def damaged(name: str, error: Exception) -> InputError:
    return InputError(f"The weights of {name} don't load: {str(error).rstrip('.')}. Copy or save the model again.")
