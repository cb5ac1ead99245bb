import torch
from torch import Tensor

from bench import LowRank, Offloaded, Permute, Scale

from .linear import EachMatrix


class ArrowCloak(EachMatrix):
    """Turn every output towards one secret vector, which hides its direction, and then scale and shuffle them.

    Wang et al., "Game of Arrows" (USENIX Security 2025), with the ranges of its authors' code. Row j becomes
    p_j w_j + q_j v, where v is the sum of the rows, each times its own k.
    """

    name = "arrowcloak"
    paper = "Wang et al., Game of Arrows (USENIX Security 2025)"
    claim = "Hiding directions defends 6.5 times as well as earlier obfuscations."

    def disguise(self, matrix: Tensor, generator: torch.Generator) -> Offloaded:
        def integers(low: int, high: int) -> Tensor:
            return torch.randint(low, high + 1, (len(matrix),), generator=generator).float()

        k, p, q = integers(0, 4), integers(1, 2), integers(-5, 5)
        mask = LowRank((q / p)[:, None], (k @ matrix.float().cpu())[None])
        steps = [Scale(p), Permute.drawn(len(matrix), generator)]
        return Offloaded(matrix, mask=mask, outputs=steps, boundary=self.boundary)
