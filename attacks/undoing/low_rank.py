"""Telling an additive mask of low rank from the tuning that it covers.

Removing too much only moves the copy towards the base, whereas a mask that is left in can do any harm. So the leading
singular directions of the change are removed, unless their sizes show that they are not the mask's.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from bench import Meter

from .matching import metered_matmul, top_singular_vectors

STANDS_OUT = 2.0
"""A singular value this many times another is clearly above it."""
MARGIN = 1.2
"""Allows for error in the estimate of a mask's singular values."""
TUNING_DIRECTIONS = 16
"""How many of the tuning's directions may lie above a mask that is still to be removed exactly."""


def without_low_rank(meter: Meter, released: Tensor, base: Tensor, rank: int) -> Tensor:
    """Estimate the tuned matrix from a release that adds a mask of this rank to it."""
    meter.charge(16.0 * base.numel())
    change = released.double() - base  # In float32, the errors of removing a large mask would exceed the tuning.
    change, strength = without_mean(change)
    noise = rounding_error(released, rank)
    rank -= strength is not None
    _, right = top_singular_vectors(meter, change, rank + TUNING_DIRECTIONS + 1)
    parts = metered_matmul(meter, change, right)
    sizes = torch.nn.functional.pad(parts.norm(dim=0), (0, 2 * rank + 1)).tolist()
    total = change.square().sum().item()

    # The directions before `first` are the tuning's, and those from there to `last` are the mask's.
    if rank and sizes[rank - 1] > STANDS_OUT * sizes[rank]:
        first, last = 0, rank
    elif strength is None:
        first, last = 0, _harmful(sizes[: rank + 1], total)
    else:
        least, most = _singular_range(strength, rank, change.shape)
        first = sum(size > MARGIN * most for size in sizes)
        last = first + rank
        if first > TUNING_DIRECTIONS or strength < MARGIN * sizes[last]:  # The mask lies among the tuning's directions.
            last, noise = first, noise + rank * strength**2
        else:  # Where the tuning has few directions, the weakest of the mask's may be most of what follows `last`.
            doubtful = _squares(size for size in sizes[last:] if MARGIN * size > least)
            noise += doubtful if 2 * doubtful > total - _squares(sizes[:last]) else 0

    tuning = metered_matmul(meter, parts[:, :first], right[:, :first].T)
    rest = change - metered_matmul(meter, parts[:, :last], right[:, :last].T)
    # Noise that can't be removed is shrunk with all that it is mixed into, as by a Wiener filter.
    signal = max(1 - noise / max(rest.square().sum().item(), 1e-30), 0)
    return (base + tuning + signal * rest).float()


def without_mean(change: Tensor) -> tuple[Tensor, float | None]:
    """Remove the mask's mean, and estimate the size of its other singular values. None if the mask shows no mean.

    Factors with elements of one sign, as LoRO's are, make one direction in which all elements are alike. Wedderburn's
    rank reduction removes it, and the spread of the rows' and columns' means gives that of the factors' elements.
    """
    rows, columns, mean = change.mean(1), change.mean(0), change.mean()
    by_row, by_column = rows.std(correction=0), columns.std(correction=0)
    if mean.abs() <= by_row.maximum(by_column):
        return change, None
    strength = by_row * by_column / mean.abs() * change.numel() ** 0.5
    return change - rows[:, None] * columns / mean, strength.item()


def rounding_error(released: Tensor, rank: int) -> float:
    """The expected squared error from summing the mask in float32, and from storing the release in its dtype."""
    powers_of_two = released.double().abs().log2().floor().exp2()
    steps = torch.finfo(released.dtype).eps ** 2 + rank * torch.finfo(torch.float32).eps ** 2
    return powers_of_two.square().sum().item() * steps / 12


def _singular_range(strength: float, rank: int, shape: torch.Size) -> tuple[float, float]:
    """Bound the singular values of a product of two random factors, by Marchenko and Pastur's law for each."""
    left, right = (min(rank / side, 1) ** 0.5 for side in shape)
    return strength * (1 - left) * (1 - right), strength * (1 + left) * (1 + right)


def _squares(sizes: Iterable[float]) -> float:
    return sum(size**2 for size in sizes)


def _harmful(sizes: list[float], total: float) -> int:
    """How many leading directions to remove, given one more size than the mask's rank, and the change's squared norm.

    The rest may stay if they don't stand out and are small beside the tuning, which is at least what lies beyond them.
    """
    *masked, beyond = sizes
    least_tuning = total - _squares(masked)
    return sum(
        size > STANDS_OUT * beyond or 2 * _squares(masked[number:]) > least_tuning for number, size in enumerate(masked)
    )
