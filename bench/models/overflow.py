"""Reporting values that are too large for float16, whose range is far smaller than that of the other dtypes."""

import torch
from torch import Tensor

from bench.common.errors import InputError


class Float16Overflow(InputError, FloatingPointError):
    """The model can't run in float16. The user can fix that, so it is wrong input and has no traceback."""


def overflow(what: str) -> Float16Overflow:
    """The error for `what`, a plural such as "The model's logits"."""
    return Float16Overflow(
        f"{what} are NaN or infinite in float16, which overflows above 65,504. "
        "Give --dtype bfloat16 or --dtype float32, which have a far wider range."
    )


def check_overflow(values: Tensor, dtype: torch.dtype, what: str) -> None:
    """Raise if `values`, computed in `dtype`, overflowed. Only float16 is checked, since it makes a GPU's host wait."""
    if dtype == torch.float16 and not values.isfinite().all():
        raise overflow(what)
