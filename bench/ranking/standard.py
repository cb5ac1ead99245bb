"""Which of today's standard attacks can be required of results that were stored earlier."""

from collections.abc import Sequence
from functools import cache

from bench.files import configs_folder
from bench.yaml_files import read_yaml


def required(standard: Sequence[str], format: int) -> list[str]:
    return [name for name in standard if _since().get(name, 1) <= format]


@cache
def _since() -> dict[str, int]:
    return read_yaml(configs_folder() / "standard-since.yaml")
