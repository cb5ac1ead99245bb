"""Base classes and helpers for the defenses that run disguised matrix products on an untrusted GPU."""

from abc import abstractmethod
from contextlib import suppress
from itertools import product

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
    Role,
    Victim,
    find_projection,
    matrices,
)


class Offloading(Defense):
    """A defense that runs matrix products outside the enclave, with disguised weights."""

    boundary: Boundary = "padded"
    """`padded` where one-time pads hide each product from the customer, and `clear` where they see and choose it."""


class EachMatrix(Offloading):
    """Disguises each layer matrix with its own secret keys. Embeddings, norms, biases and the head stay public."""

    def protect(self, victim: Victim, context: Context) -> Deployment:
        found = matrices(victim).items()
        return Deployment(offloaded={name: self.disguise(matrix, context.generator) for name, matrix in found})

    @abstractmethod
    def disguise(self, matrix: Tensor, generator: torch.Generator) -> Offloaded:
        """Disguise one matrix, which has a row for each output."""


def fused_projections(anatomy: Anatomy) -> dict[str, list[Tensor]]:
    """Map each matrix that fuses q, k and v, or gate and up, to the rows of each projection in it."""
    fusions: list[list[Role]] = [["q", "k", "v"], ["gate", "up"]]
    fused = {}
    for layer, roles in product(range(anatomy.num_layers), fusions):
        with suppress(NotApplicable):
            first = find_projection(anatomy, layer, roles[0])
            if len(first.rows) < anatomy.shapes[first.weight][first.transposed]:
                fused[first.weight] = [find_projection(anatomy, layer, role).rows for role in roles]
    return fused


def uniform(low: float, high: float, *shape: int, generator: torch.Generator) -> Tensor:
    return torch.empty(shape).uniform_(low, high, generator=generator)
