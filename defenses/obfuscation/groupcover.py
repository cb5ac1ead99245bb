from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from bench import Mix, NotApplicable, Offloaded, Permute

from .linear import EachMatrix

GROUP = 4
WORST_CONDITION = 200


class GroupCover(EachMatrix):
    """Mix the outputs in groups of four that are unlike each other, and permute the inputs.

    Zhang et al., "GroupCover" (ICML 2024), as its authors' code has it. Redrawing ill-conditioned mixtures is ours.
    """

    name = "groupcover"
    paper = "Zhang et al., GroupCover (ICML 2024)"
    claim = "It protects over three times as well as earlier obfuscations."

    permutes: Literal["inputs", "outputs"] = "inputs"
    """With `outputs`, it is the variant that the BiShield paper attacks."""

    def disguise(self, matrix: Tensor, generator: torch.Generator) -> Offloaded:
        outputs, inputs = matrix.shape
        if outputs % GROUP:
            raise NotApplicable(f"a matrix's {outputs} outputs don't make groups of {GROUP}")
        order = grouped(matrix.float()).int()
        mixed = [Permute(order), Mix(mixtures(outputs // GROUP, generator))]
        if self.permutes == "outputs":
            return Offloaded(matrix, outputs=[*mixed, Permute.drawn(outputs, generator)], boundary=self.boundary)
        in_place = [*mixed, Permute(order.argsort().int())]
        return Offloaded(matrix, inputs=[Permute.drawn(inputs, generator)], outputs=in_place, boundary=self.boundary)


def grouped(rows: Tensor) -> Tensor:
    """Order the rows in groups of four, by pairing unlike rows and then unlike pairs."""
    pairs = paired(rows)
    return pairs[paired(rows[pairs.to(rows.device)].mean(1))].flatten()


def paired(rows: Tensor) -> Tensor:
    """Pair each row with the free row that is least like it, starting from the row most like all the others."""
    cosines = normalize(rows) @ normalize(rows).T
    likeness, taken, pairs = cosines.cpu().numpy(), np.zeros(len(rows), dtype=bool), []
    for row in cosines.mean(0).argsort(descending=True, stable=True).tolist():
        if not taken[row]:
            taken[row] = True
            partner = int(np.where(taken, np.inf, likeness[row]).argmin())
            taken[partner] = True
            pairs.append((row, partner))
    return torch.tensor(pairs)


def mixtures(count: int, generator: torch.Generator) -> Tensor:
    """Draw `count` random mixing matrices, redrawing any that is ill-conditioned."""
    blocks, poor = torch.empty(count, GROUP, GROUP), torch.ones(count, dtype=torch.bool)
    while poor.any():
        blocks[poor] = torch.randint(1, 100, (int(poor.sum()), GROUP, GROUP), generator=generator).float()
        poor = ~(torch.linalg.cond(blocks.double()) < WORST_CONDITION)
    return blocks
