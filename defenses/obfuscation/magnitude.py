import math

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from bench import Offloaded, Sparse

from .linear import EachMatrix


class Magnitude(EachMatrix):
    """Add noise to the largest weights of each matrix. The enclave holds that noise, and subtracts its product.

    Our reading of Hou et al., "Model Protection: Real-Time Privacy-Preserving Inference Service for Model Privacy at
    the Edge" (IEEE TDSC, 2022).
    """

    name = "magnitude"
    paper = "Hou et al., Model Protection (IEEE TDSC, 2022)"
    claim = "Hiding a small share of the weights makes the released model useless to a thief."

    share: float = Field(default=0.01, gt=0, le=1)
    """How much of each matrix gets noise."""
    noise: PositiveFloat = 10.0
    """The noise's deviation, in units of the matrix's."""

    def disguise(self, matrix: Tensor, generator: torch.Generator) -> Offloaded:
        places = largest(matrix.abs().flatten(), math.ceil(self.share * matrix.numel())).int()
        values = torch.randn(len(places), generator=generator) * self.noise * matrix.float().std().item()
        return Offloaded(matrix, mask=Sparse(places, values), boundary=self.boundary)


def largest(sizes: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` largest sizes, from the largest down."""
    candidates = (sizes >= sizes.topk(count, sorted=False).values.min()).nonzero()[:, 0]
    # Weights stored in 16 bits have many ties, which a stable sort breaks alike on every machine.
    return candidates[sizes[candidates].argsort(descending=True, stable=True)[:count]]
