from collections.abc import Sequence

import torch
from pydantic import PositiveInt, field_validator
from torch import Tensor

from bench import Context, Deployment, LowRank, Offloaded, Sizes, Victim, matrices

from ..partition.layers import Spans, indices
from .linear import Offloading, fused_projections
from .singular import largest_rank, leading_parts

FACTORS = torch.float16
"""The factors' dtype. They hold square roots of singular values, so they need its precision more than a wide range."""


class Slip(Offloading):
    """Keep the leading singular parts of each matrix in the enclave, and offload the remainder under one-time pads.

    Our reading of Refael et al., "SLIP" (arXiv 2407.10886), with our own defaults. The projections of a fused matrix
    are split apart from each other, so that q and k can't take the parts that v should get.
    """

    name = "slip"
    version = 2
    paper = "Refael et al., SLIP: Securing LLMs IP Using Weights Decomposition (arXiv 2407.10886)"
    claim = "A few singular components keep the model from being stolen, even by fine-tuning, at no loss of accuracy."

    rank: PositiveInt = 32
    """How many singular parts of each matrix stay inside. A matrix gives up at most half of its parts."""
    layers: Spans = "all"
    """The layers whose matrices are split: `all`, or indices and ranges such as `0-3,-1`."""

    @field_validator("layers")
    @classmethod
    def _covers_something(cls, layers: str) -> str:
        if layers == "none":
            raise ValueError("layers=none leaves nothing to secure. Name some layers")
        return layers

    def check_depth(self, layers: int) -> None:
        indices(self.layers, layers)

    def protect(self, victim: Victim, context: Context) -> Deployment:
        found, covered = matrices(victim), self.covered(victim)
        return Deployment(offloaded={name: self.split(found[name], rows) for name, rows in covered.items()})

    def covered(self, victim: Victim) -> dict[str, list[Tensor]]:
        """Map each matrix of `layers` to the rows of each of its projections, or to nothing if it is not fused."""
        anatomy = victim.anatomy
        layers, fused = indices(self.layers, anatomy.num_layers), fused_projections(anatomy)
        return {name: fused.get(name, []) for name in matrices(victim) if anatomy.block(name) in layers}

    def kept(self, shape: Sequence[int], projections: list[Tensor]) -> int:
        """Return how many parts stay inside, for a matrix of this shape or for each of its projections."""
        return max(min(self.rank, min(*shape, *map(len, projections)) // 2), 1)

    def split(self, matrix: Tensor, projections: list[Tensor]) -> Offloaded:
        """Offload a matrix less its leading parts."""
        groups = [rows.to(matrix.device) for rows in projections or [torch.arange(len(matrix))]]
        rank = self.kept(matrix.shape, projections)
        # The remainder is computed from the rounded factors, so their rounding is not served.
        left = matrix.new_zeros(len(matrix), len(groups), rank, dtype=FACTORS)
        right = left.new_empty(len(groups), rank, matrix.shape[1])
        for number, rows in enumerate(groups):
            outputs, right[number] = leading_parts(matrix[rows], rank)
            left[rows, number] = -outputs.to(FACTORS)
        mask = LowRank(left.flatten(1), right.flatten(0, 1))
        # Finer digits would show what the secret parts must add to give the checkpoint's 16-bit numbers.
        rounded_to = _coarsest_dtype(matrix)
        return Offloaded(matrix, mask=mask, boundary=self.boundary, projections=projections, rounded_to=rounded_to)

    def megabytes(self, sizes: Sizes) -> float | None:
        if self.boundary != "padded":
            return None
        covered, shapes = self.covered(sizes.victim), sizes.victim.anatomy.shapes
        numbers = sum(self.kept(shapes[n], rows) * max(len(rows), 1) * sum(shapes[n]) for n, rows in covered.items())
        return sizes.of(Deployment(padded=list(covered))) + numbers * FACTORS.itemsize / 1e6

    @classmethod
    def choices(cls, sizes: Sizes, megabytes: float) -> list[dict[str, int]]:
        """Propose the largest rank that fits, over all layers."""
        return largest_rank(lambda rank: cls(rank=rank).megabytes(sizes) or 0.0, sizes, megabytes)


def _coarsest_dtype(matrix: Tensor) -> torch.dtype:
    """Return the dtype with the fewest significant bits that holds every element of the matrix exactly."""
    exact = (dtype for dtype in (torch.bfloat16, torch.float16) if matrix.to(dtype).to(matrix.dtype).equal(matrix))
    return next(exact, matrix.dtype)
