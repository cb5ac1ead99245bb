"""Detects and reports overflow in float16, whose range is far smaller than that of bfloat16 and float32."""

import torch
from torch import Tensor

from bench.common.errors import InputError


class Float16Overflow(InputError, FloatingPointError):
    """A model overflowed in float16. It is an `InputError` because the user can fix it by choosing another dtype."""


def overflow(what: str) -> Float16Overflow:
    """Build the overflow error. `what` is a plural subject for its message, such as "The model's logits"."""
    return Float16Overflow(
        f"{what} are NaN or infinite in float16, which overflows above 65,504. "
        "Give --dtype bfloat16 or --dtype float32, which have a far wider range."
    )


def check_overflow(values: Tensor, dtype: torch.dtype, what: str) -> None:
    """Raise if `values` overflowed in float16. Other dtypes are not checked, since that synchronises with the GPU."""
    if dtype == torch.float16 and not values.isfinite().all():
        raise overflow(what)
