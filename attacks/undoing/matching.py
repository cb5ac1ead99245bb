"""Comparing a released matrix with the base model's, charged to the budget. Both have a row for each output."""

from abc import abstractmethod
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import normalize

from bench import (
    Attack,
    Disguised,
    Hint,
    Meter,
    Need,
    NotApplicable,
    Replica,
    Target,
    matmul,
    upright,
)

from ..from_base import filled_from_base

LOST = 4.0


class Undoing(Attack):
    """An attack that removes disguises one matrix at a time, and takes other secured weights from the base model."""

    needs = frozenset({Need.RELEASE, Need.BASE})

    @abstractmethod
    def handles(self, found: Disguised) -> bool:
        """Whether the attack can undo this kind of disguise."""

    @abstractmethod
    def undo(self, found: Disguised, base: Tensor, meter: Meter) -> Tensor:
        """Estimate the true matrix from its disguised form and the base model's matrix."""

    def check_applies(self, target: Target) -> None:
        if not any(map(self.handles, target.offloaded.values())):
            raise NotApplicable("no matrix is released in a disguise that this attack undoes")

    @torch.no_grad()
    def run(self, target: Target) -> Replica:
        replica = filled_from_base(target)
        for name in target.secured:
            if (found := target.offloaded.get(name)) and self.handles(found):
                undone = self.undo(found, base_matrix(target, name).to(found.public.device), target.meter)
                replica.load({name: upright(target.anatomy, name, undone)})
        return replica


def base_matrix(target: Target, name: str) -> Tensor:
    """Return the base model's matrix in float32, with a row for each output."""
    assert target.base is not None
    return upright(target.anatomy, name, target.base[name]).float()


def kinds(hints: Iterable[Hint]) -> list[str]:
    return [hint.kind for hint in hints]


def metered_matmul(meter: Meter, left: Tensor, right: Tensor) -> Tensor:
    """Multiply two matrices, and charge for it."""
    meter.charge(2.0 * left.numel() * right.shape[1])
    return matmul(left, right)


def cosines(meter: Meter, rows: Tensor, others: Tensor) -> Tensor:
    """Return the cosine similarity of each of `rows` with each of `others`."""
    return metered_matmul(meter, normalize(rows), normalize(others).T)


def best_assignment(meter: Meter, scores: Tensor) -> Tensor:
    """Assign each row a different column, so that the sum of their scores is greatest."""
    from scipy.optimize import linear_sum_assignment

    meter.charge(scores.numel())
    if len((best := scores.argmax(1)).unique()) == len(best):
        return best
    meter.charge(scores.numel() * len(scores) ** 0.5)  # Its worst case is far from what nearly right scores take.
    return torch.from_numpy(linear_sum_assignment(scores.cpu().numpy(), maximize=True)[1]).to(scores.device)


def rescale_to_base(meter: Meter, rows: Tensor, base: Tensor) -> Tensor:
    """Rescale each row to the norm and sign of the base's row, which tuning changes least."""
    meter.charge(8.0 * rows.numel())
    return normalize(rows) * (base.norm(dim=1) * (rows * base).sum(1).sign())[:, None]


def distance(rows: Tensor, base: Tensor) -> Tensor:
    """Return each row's distance from the base's row, relative to that row's norm."""
    return (rows - base).norm(dim=1) / base.norm(dim=1).clamp_min(1e-30)


def is_outlier(rows: Tensor, base: Tensor) -> Tensor:
    """Mark the rows that are so unusually far from the base's that the base's row is the better estimate."""
    return ~((far := distance(rows, base)) <= LOST * far.median())


def scales(
    meter: Meter, scaled: Tensor, base: Tensor, rounds: int, start: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Fit r and c so that r_i c_j base_ij is nearest to `scaled`, by alternating least squares from c = `start`."""
    meter.charge((2.0 + 8 * rounds) * base.numel())
    products, squares = scaled * base, base.square()
    # The products are r_i c_j base_ij^2, so their signs are those of one outer product.
    columns = products.sign()[products.abs().sum(1).argmax()] if start is None else start
    for _ in range(rounds):
        rows = products @ columns / (squares @ columns.square()).clamp_min(1e-30)
        columns = rows @ products / (rows.square() @ squares).clamp_min(1e-30)
    return rows.where(rows != 0, 1), columns.where(columns != 0, 1)


def top_singular_vectors(meter: Meter, matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Approximate the `count` leading left and right singular vectors, as orthonormal columns."""
    size, rounds = min(2 * count + 4, *matrix.shape), 3
    meter.charge(2.0 * matrix.numel() * size * (2 * rounds + 2))
    left, _, right = torch.svd_lowrank(matrix, size, rounds)
    return left[:, :count], right[:, :count]
