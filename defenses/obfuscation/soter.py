import torch
from pydantic import Field

from bench import Boundary, Context, Deployment, Offloaded, Outline, Scale, Sketch, Victim, matrices

from .linear import Offloading, disguising, uniform


class Soter(Offloading):
    """Keep a random fifth of the matrices in the enclave, and release each of the others times a secret number.

    Our reading of Shen et al., "SOTER" (USENIX ATC, 2022). The numbers' range is that of a later author's port.
    """

    name = "soter"
    paper = "Shen et al., SOTER (USENIX ATC, 2022)"
    claim = "Scaled operators can run on an untrusted GPU while the model stays confidential."

    share: float = Field(default=0.2, ge=0, lt=1)
    """Of the matrices, which run inside."""
    boundary: Boundary = "clear"
    """It blinds activations by a number and doesn't pad them, so their directions show."""

    def protect(self, victim: Victim, context: Context) -> Deployment:
        found, generator = matrices(victim), context.generator
        names = list(found)
        inside = {names[i] for i in torch.randperm(len(names), generator=generator)[: round(self.share * len(names))]}
        offloaded = {
            name: Offloaded(found[name], outputs=[Scale(uniform(1, 6, 1, generator=generator))], boundary=self.boundary)
            for name in names
            if name not in inside
        }
        return Deployment(secured=sorted(inside), offloaded=offloaded)

    def outline(self, sketch: Sketch) -> Outline:
        return disguising(sketch)
