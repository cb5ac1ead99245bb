"""Reads a query mix: a YAML file that says which datasets queries are drawn from, and how many from each."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from bench.common.errors import InputError, unknown_name
from bench.common.yaml_files import read_yaml
from bench.data.prompts import FORMATS
from bench.data.texts import TEXTS


class Source(BaseModel):
    """One dataset of a query mix, and how many samples to draw from it."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    dataset: str = Field(pattern=r"^\w[\w.-]*(/\w[\w.-]*)?$")
    split: str = Field("train", pattern=r"^\w[\w.-]*$")
    format: str = "text"
    train: PositiveInt | None = None
    """How many training samples to draw; by default, all that are not held out."""
    held_out: NonNegativeInt = 0
    """How many samples to set aside for validation. The same number again is set aside for calibration."""
    instead_of: str | None = None
    """The name of another source. If it is given, this source is a fallback, used only when that one is unavailable."""
    required: bool = False
    """Whether it is an error for this source to be unavailable, even when the mix is allowed to be incomplete."""


class MixSpec(BaseModel):
    """The contents of a query mix's YAML file."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    description: str = ""
    sources: dict[str, Source] = Field(min_length=1)
    optional: bool = False
    """Whether the mix is empty, and no error, if none of its sources is available. It suits an attack's further mix."""


def read_mix(path: Path) -> MixSpec:
    try:
        mix = MixSpec.model_validate(read_yaml(path))
    except ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise InputError(
            f"{path} is not a query mix ({faults}). "
            f"A mix has `sources`, each with some of: {', '.join(Source.model_fields)}."
        ) from error
    drawn = [(source.dataset, source.split) for source in mix.sources.values()]
    for name, source in mix.sources.items():
        if source.format not in FORMATS:
            raise InputError(f"{path}, source {name}: {unknown_name('format', source.format, FORMATS)}")
        if drawn.count((source.dataset, source.split)) > 1:
            raise InputError(f"{path} draws on {source.dataset} ({source.split}) twice. Keep one source for it.")
    if not mix.optional and not any(source.held_out or source.dataset in TEXTS for source in mix.sources.values()):
        raise InputError(f"{path} leaves nothing for validation and calibration. Give a source `held_out: 500`.")
    return mix
