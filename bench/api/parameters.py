"""The typed parameters of plugins."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer

from bench.common.files import without_folder

OwnPath = Annotated[
    str,
    BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value),
    PlainSerializer(without_folder),
]
"""The type of a parameter that may be a path. A record stores only the path's last component."""


class Parameters(BaseModel):
    """The base class of plugins and transforms, whose typed fields are their parameters.

    The fields are validated, shown by `bench list` with their docstrings, and stored in the record.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
