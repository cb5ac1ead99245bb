"""What a release with an additive mask of low rank shows: most of the matrix, and the directions where the rest is."""

from typing import NamedTuple

import torch
from torch import Tensor

from bench import Disguised, Meter, Replica, Target, upright

from ...status import still_random
from ...undoing.mask_strip import MaskStrip
from ...undoing.matching import metered_matmul, top_singular_vectors

NEGLIGIBLE = 0.2
"""A singular value or a remainder that is under this fraction of what it is compared with counts as zero."""


class Subspace(NamedTuple):
    """The matrices `left @ a + b @ right.T`, for any a and b. Each side has orthonormal columns, perhaps none."""

    left: Tensor
    right: Tensor


def start_from_releases(target: Target, replica: Replica) -> dict[str, Subspace]:
    """Start each random matrix that is only masked from its release, and find where masked matrices may be wrong.

    Returns a subspace, in the model's own layout, for each matrix whose error is known to lie in one.
    """
    subspaces, random, strip = {}, set(still_random(target, replica)), MaskStrip()
    for name in (name for name in target.offloaded if replica.status[name] != "exact"):
        found = target.offloaded[name]
        if not found.mask or found.outputs or not strip.handles(found):
            continue
        release = upright(target.anatomy, name, found.public.to(replica.device))
        rank = found.mask.size if found.mask.kind == "low-rank" and 2 * found.mask.size <= min(release.shape) else 0
        subspace = _null_space(target.meter, release.float(), rank) if rank and name in random else None
        if name in random:
            start = found.public if subspace else _stripped(found, target.meter)
            replica.load({name: upright(target.anatomy, name, start)})
        if rank and not subspace:
            estimate = replica.copy_of([name])[name]
            learnt = estimate if target.base is None else estimate - target.base[name].to(estimate)
            subspace = _removed(target.meter, release - estimate, rank, learnt.norm())
        if subspace:
            subspaces[name] = subspace
    return subspaces


def _stripped(found: Disguised, meter: Meter) -> Tensor:
    """With no base to compare with, remove what stands out from the matrix itself."""
    return MaskStrip().undo(found, torch.zeros_like(found.public, dtype=torch.float32), meter)


def _null_space(meter: Meter, release: Tensor, rank: int) -> Subspace | None:
    """Find the directions that are missing from a release whose mask cancels some of the matrix's singular parts."""
    if len(release) < release.shape[1]:
        found = _null_space(meter, release.T, rank)
        return found and Subspace(found.right, found.left)
    meter.charge(10.0 * release.shape[1] ** 3)
    squares, vectors = torch.linalg.eigh(metered_matmul(meter, release.double().T, release.double()))
    if squares[rank - 1] >= NEGLIGIBLE**4 * squares[rank]:
        return None
    return Subspace(release.new_zeros(len(release), 0), vectors[:, :rank].float())


def _removed(meter: Meter, removed: Tensor, rank: int, learnt: Tensor) -> Subspace | None:
    """Return the directions of what an earlier step removed from a release, if that has just the mask's rank.

    All else in the release is then right. A mask that is as weak as the tuning has no directions that can be told.
    """
    left, right = top_singular_vectors(meter, removed.double(), rank)
    along = metered_matmul(meter, removed.double(), right)
    rest = (removed - metered_matmul(meter, along, right.T)).norm()
    is_whole = rest < NEGLIGIBLE * learnt and rest < along[:, -1].norm()
    return Subspace(left.float(), right.float()) if is_whole else None
