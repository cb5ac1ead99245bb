"""Saves and loads nested containers of tensors and JSON values, as one safetensors file with a checksum."""

import json
import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from bench.common.checksums import checksums
from bench.common.files import atomic_write
from bench.common.hashing import digest

log = logging.getLogger(__name__)


def checksum(*tensors: Tensor) -> str:
    """Return one checksum of all these tensors."""
    return digest(checksums(tensors))


def save_safetensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write a new file with the permissions that the umask allows. safetensors alone lets only the owner read it."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata)
    path.chmod(mode)


def write_tensors(path: Path, tree: Any) -> None:
    """Save nested dicts, lists and tuples of tensors and JSON values to `path`, atomically and without pickle.

    Raises `OSError` if the disk is full, and `TypeError` for a value of any other type.
    """
    tensors: list[Tensor] = []
    layout = json.dumps(_encode(tree, tensors, set())).encode()
    tensors.append(torch.frombuffer(bytearray(layout), dtype=torch.uint8))
    with atomic_write(path, durable=False) as temporary:
        try:
            numbered = {str(i): tensor for i, tensor in enumerate(tensors)}
            save_safetensors(numbered, temporary, {"checksum": checksum(*tensors)})
        except SafetensorError as error:
            raise OSError(str(error)) from error


def _encode(value: Any, tensors: list[Tensor], storages: set[int]) -> Any:
    """Convert `value` to JSON, appending each tensor to `tensors` and leaving its index and strides in its place.

    This is not a nested function, because a recursive closure is a reference cycle. The cycle would keep every
    checkpoint's tensors in memory.
    """
    encode = partial(_encode, tensors=tensors, storages=storages)
    if isinstance(value, Tensor):
        dense = value.detach().cpu().contiguous()
        tensors.append(dense.clone() if dense.untyped_storage().data_ptr() in storages else dense)
        storages.add(dense.untyped_storage().data_ptr())
        # The strides are kept because a matrix product rounds differently when its operands are laid out differently.
        return {"tensor": [len(tensors) - 1, torch.empty_like(value, device="meta").stride()]}
    if isinstance(value, dict):
        return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": list(map(encode, value))}
    return list(map(encode, value)) if isinstance(value, list) else value


def read_tensors(path: Path) -> Any:
    """Load what `write_tensors` saved. Return None if the file is missing, or delete it and return None if damaged."""
    if not path.exists():
        return None
    try:
        with safe_open(path, "pt") as file:
            tensors = [file.get_tensor(str(i)) for i in range(len(file.keys()))]
            sound = (file.metadata() or {}).get("checksum") == checksum(*tensors)
    except (SafetensorError, OSError):
        sound = False
    if not sound:
        log.warning("%s is damaged, so it is computed again.", path)
        path.unlink(missing_ok=True)
        return None

    def decode(tagged: dict[str, Any]) -> Any:
        if "tensor" in tagged:
            index, stride = tagged["tensor"]
            return tensors[index].new_empty_strided(tensors[index].shape, stride).copy_(tensors[index])
        return dict(tagged["dict"]) if "dict" in tagged else tuple(tagged["tuple"])

    return json.loads(tensors[-1].numpy().tobytes(), object_hook=decode)
