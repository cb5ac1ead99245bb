"""The typed parameters of plugins."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer

from bench.common.files import bare

OwnPath = Annotated[
    str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value), PlainSerializer(bare)
]
"""A parameter that may name a file or folder. A record holds only its last name."""


class Parameters(BaseModel):
    """Typed fields, from which come validation, `bench list` and the record. A field's docstring describes it."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
