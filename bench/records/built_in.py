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


def built_in_steps(attack: str) -> list[dict[str, Any]]:
    """Return the description of each step of an attack or a chain, or an empty list unless all are built in."""
    known, steps = built_in("attacks"), attack.split("+")
    return [known[step] for step in steps] if known.keys() >= set(steps) else []
