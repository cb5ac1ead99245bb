"""Finding a model's architecture with no download of its weights."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from bench.common.errors import InputError
from bench.common.files import configs_folder
from bench.common.yaml_files import read_yaml
from bench.models.loading.networks import load_config
from bench.models.loading.source import ModelSource, base_name

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def architecture(name: str) -> PreTrainedConfig:
    """Load a model's config from a file or folder, from the configs that ship with bench, or from the hub."""
    from huggingface_hub import hf_hub_download
    from transformers import AutoConfig

    path, shipped = Path(name).expanduser(), read_yaml(configs_folder() / "architectures.yaml")
    if (path / "adapter_config.json").exists():
        return architecture(base_name(path))
    if not path.exists() and name in shipped:
        return AutoConfig.for_model(**shipped[name])
    if not path.exists():
        try:
            path = Path(hf_hub_download(name, "config.json"))
        except Exception as error:  # The hub's client raises its HTTP library's errors as well as its own.
            raise InputError(
                f"{name} is no file or folder here, and the hub didn't supply its config.json "
                f"({type(error).__name__}). Check the name, or give --model that file."
            ) from error
    return load_config(ModelSource(name, path, None))
