"""An export's list of files, and checking a folder against it."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from bench.common.errors import InputError
from bench.common.hashing import file_digest

SIDES = ("public", "secured")


class FileEntry(BaseModel):
    bytes: int
    sha256: str


class Manifest(BaseModel):
    """An export's manifest.json: its model, its defense, and the size and hash of each of its files."""

    format: Literal[1, 2, 3] = 3
    """Before format 3, secrets and noise came from no cipher. Format 1 has no noise key and no generation config."""
    model: str
    model_digest: str
    defense: str
    params: dict[str, Any]
    secured_layers: list[int]
    secured_parameters: int
    parameters: int
    secured_megabytes: float | None = None
    """All that the enclave holds, as in a record's `price`. It is known from format 3 on."""
    files: dict[str, FileEntry]
    """Each file, by its path within the export."""


def list_files(folder: Path) -> dict[str, FileEntry]:
    """Return the size and hash of each file in an export's two halves, by its relative path."""
    paths = sorted(path for side in SIDES for path in (folder / side).rglob("*") if path.is_file())
    return {
        path.relative_to(folder).as_posix(): FileEntry(bytes=path.stat().st_size, sha256=file_digest(path))
        for path in paths
    }


def read_manifest(folder: Path) -> Manifest:
    """Read an export's manifest, and raise `InputError` unless the folder holds exactly the listed files.

    An extra file is an error too, since it could change how the tokenizer loads.
    """
    try:
        manifest = Manifest.model_validate_json((folder / "manifest.json").read_bytes())
    except (OSError, ValidationError) as error:
        raise InputError(
            f"{folder} has no manifest.json that this release can read. Give a folder that `bench export` wrote, "
            "and if a later release wrote it, upgrade."
        ) from error
    found = list_files(folder)
    for name in sorted({*found, *manifest.files}):
        if name not in manifest.files:
            raise InputError(f"{folder / name} is not in the manifest. Remove it.")
        if found.get(name) != manifest.files[name]:
            fault = "differs from the manifest in size or hash" if name in found else "is missing"
            raise InputError(f"{folder / name} {fault}. Copy it again from the original export.")
    return manifest
