"""Downloads a model from the Hugging Face hub, or finds it in the local cache."""

from __future__ import annotations

import glob
from contextlib import suppress
from pathlib import Path

from bench.common.errors import InputError
from bench.models.loading.checkpoint import ADAPTER_CONFIG, BESIDE_WEIGHTS, INDEX, PICKLED, has_weights, weight_files
from bench.models.loading.quantised import SIDE_FILES, check_method

FILES = ["model.safetensors", "adapter_model.safetensors", INDEX, *BESIDE_WEIGHTS, *SIDE_FILES]
"""The files to download first. Other copies of the weights, such as consolidated.safetensors, are not downloaded."""


def cached(name: str, revision: str | None) -> Path | None:
    """Return the model's folder in the Hugging Face cache, or None if it is not completely downloaded."""
    with suppress(OSError, ValueError):
        folder = _fetch(name, revision, FILES, local=True)
        if has_weights(folder) and (any(folder.glob("tokenizer*")) or (folder / ADAPTER_CONFIG).exists()):
            return folder
    return None


def download(name: str, revision: str | None) -> Path:
    """Return the model's folder in the Hugging Face cache, downloading it first if necessary."""
    from huggingface_hub import errors, is_offline_mode

    if folder := cached(name, revision):
        _complete(name, folder.name)
        return folder
    try:
        if not is_offline_mode():
            folder = _configuration(name, revision).parent
            check_method(folder, name)
            revision = folder.name
        folder = _fetch(name, revision, FILES)
        if not has_weights(folder):
            shards = [glob.escape(file.name) for file in weight_files(folder) if file.suffix == ".safetensors"]
            folder = _fetch(name, revision, shards or PICKLED)
    except InputError:
        raise
    except errors.GatedRepoError as error:
        raise InputError(f"{name} is gated. Accept its licence on huggingface.co, then run `hf auth login`.") from error
    except errors.RemoteEntryNotFoundError as error:
        raise InputError(
            f"{name} has no config.json on the hub, so it is in another format than transformers', such as GGUF. "
            "Give --model the checkpoint that it was made from."
        ) from error
    except Exception as error:  # The hub's client raises its HTTP library's errors as well as its own.
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        raise InputError(
            f"{name} is no folder here, and the hub didn't supply it "
            f"({f'HTTP {status}' if status else type(cause).__name__}). Check the name and the network, or give "
            "--model a folder. If the hub is busy, run the same command later."
        ) from error
    # If the hub won't list the files, its client returns whatever is in the cache, without an error.
    if not has_weights(folder):
        raise InputError(
            f"The hub didn't supply the weights of {name}. If it is busy, run the same command later. Otherwise give "
            "--model one that has safetensors or PyTorch weights."
        )
    return folder


def _complete(name: str, commit: str) -> None:
    """Fetch the small files that another program left out of the cache, so that a commit has one digest for all.

    Once the client has the commit's list of files, `cached` notices a missing one, and the hub is not asked again.
    """
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        get_cached_repo_tree(name, revision=commit)
    except errors.CachedRepoTreeNotFoundError:
        with suppress(Exception):  # The model loads as it is, so a hub that is out of reach must not stop the run.
            _fetch(name, commit, BESIDE_WEIGHTS)


def _configuration(name: str, revision: str | None) -> Path:
    """Download config.json, or else adapter_config.json, and return its path, whose folder names the commit.

    This resolves the commit because the client retries a single file after a 429 or a timeout, but not a snapshot.
    """
    from huggingface_hub import errors, hf_hub_download

    with suppress(errors.RemoteEntryNotFoundError):
        return Path(hf_hub_download(name, "config.json", revision=revision))
    return Path(hf_hub_download(name, ADAPTER_CONFIG, revision=revision))


def _fetch(name: str, revision: str | None, patterns: list[str], local: bool = False) -> Path:
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(
            name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"], local_files_only=local
        )
    )
