from collections import defaultdict

import torch
from pydantic import Field

from bench import Anatomy, Boundary, Context, Deployment, Offloaded, Outline, Scale, Sketch, Victim, matrices

from .linear import Offloading, disguising, uniform


class Soter(Offloading):
    """Keep a random fifth of the matrices in the enclave, and release each of the others times a secret number.

    Our reading of Shen et al., "SOTER" (USENIX ATC, 2022). The numbers' range is that of a later author's port.
    The fifth is drawn from each kind of matrix apart, so that the enclave has the same size under every key.
    """

    name = "soter"
    version = 2
    paper = "Shen et al., SOTER (USENIX ATC, 2022)"
    claim = "Scaled operators can run on an untrusted GPU while the model stays confidential."

    share: float = Field(default=0.2, ge=0, lt=1)
    """Of the matrices, which run inside."""
    boundary: Boundary = "clear"
    """It blinds activations by a number and doesn't pad them, so their directions show."""

    def protect(self, victim: Victim, context: Context) -> Deployment:
        found, generator = matrices(victim), context.generator
        inside = self.choose(victim.anatomy, list(found), generator)
        offloaded = {
            name: Offloaded(found[name], outputs=[Scale(uniform(1, 6, 1, generator=generator))], boundary=self.boundary)
            for name in found
            if name not in inside
        }
        return Deployment(secured=sorted(inside), offloaded=offloaded)

    def choose(self, anatomy: Anatomy, names: list[str], generator: torch.Generator) -> set[str]:
        """The matrices that run inside. Those of one kind have the same place in their layers, and the same shape."""
        kinds = defaultdict(list)
        for name in names:
            kinds[name.removeprefix(f"{anatomy.layers_name}.{anatomy.block(name)}."), anatomy.shapes[name]].append(name)
        inside: set[str] = set()
        seen = 0
        for kind in kinds.values():
            seen += len(kind)
            count = round(self.share * seen) - len(inside)
            inside |= {kind[i] for i in torch.randperm(len(kind), generator=generator)[:count].tolist()}
        return inside

    def outline(self, sketch: Sketch) -> Outline:
        return disguising(sketch)
