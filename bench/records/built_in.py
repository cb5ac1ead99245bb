"""Reads the descriptions of the built-in plugins from a file, since importing the plugins would import torch."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from bench.common.files import configs_folder


def catalogue_file() -> Path:
    return configs_folder() / "catalogue.json"


@cache
def built_in(kind: str) -> dict[str, dict[str, Any]]:
    """Return the descriptions of the built-in plugins by name. `kind` is "defenses" or "attacks"."""
    return {plugin["name"]: plugin for plugin in json.loads(catalogue_file().read_bytes())[kind]}
