"""What the defenses that offload products share."""

from abc import abstractmethod
from contextlib import suppress

import torch
from torch import Tensor

from bench import (
    Anatomy,
    Boundary,
    Context,
    Defense,
    Deployment,
    NotApplicable,
    Offloaded,
    Outline,
    Part,
    Role,
    Sketch,
    Victim,
    find_projection,
    matrices,
)


class Offloading(Defense):
    boundary: Boundary = "padded"
    """`padded` where one-time pads hide each product from the customer, and `clear` where they see and choose it."""


def disguising(sketch: Sketch, first: int = 0) -> Outline:
    return Outline(Part(first, sketch.layers - 1), releases=True)


class EachMatrix(Offloading):
    """Every matrix of the layers gets keys of its own. Embeddings, norms, biases and the head stay public."""

    def protect(self, victim: Victim, context: Context) -> Deployment:
        found = matrices(victim).items()
        return Deployment(offloaded={name: self.disguise(matrix, context.generator) for name, matrix in found})

    @abstractmethod
    def disguise(self, matrix: Tensor, generator: torch.Generator) -> Offloaded:
        """`matrix` has a row for each output."""

    def outline(self, sketch: Sketch) -> Outline:
        return disguising(sketch)


def projections_in(anatomy: Anatomy, name: str, outputs: int) -> list[Tensor]:
    """The rows of each projection in a matrix that fuses q, k and v, or gate and up. Of any other, all its rows."""
    fusions: list[list[Role]] = [["q", "k", "v"], ["gate", "up"]]
    for roles in fusions:
        with suppress(NotApplicable):
            found = [find_projection(anatomy, anatomy.block(name), role) for role in roles]
            if all(projection.weight == name for projection in found):
                return [projection.rows for projection in found]
    return [torch.arange(outputs)]


def uniform(low: float, high: float, *shape: int, generator: torch.Generator) -> Tensor:
    return torch.empty(shape).uniform_(low, high, generator=generator)
