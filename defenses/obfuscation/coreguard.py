from pydantic import Field

from bench import Context, Deployment, NotApplicable, Offloaded, Permute, Victim

from .linear import Offloading
from .locking import authorising, locked


class CoreGuard(Offloading):
    """Lock the upper layers and the head with one permutation, which the enclave applies once, halfway up.

    Our reading of Li et al., "CoreGuard" (NeurIPS 2025, arXiv 2410.13903).
    """

    name = "coreguard"
    paper = "Li et al., CoreGuard (NeurIPS 2025, arXiv 2410.13903)"
    claim = "One authorisation for each token protects about as well as a black box."

    share: float = Field(default=0.5, gt=0, lt=1)
    """The share of the layers that are locked."""

    def protect(self, victim: Victim, context: Context) -> Deployment:
        anatomy, generator = victim.anatomy, context.generator
        if anatomy.num_layers < 2:
            raise NotApplicable("it needs a layer to lock, and one before it")
        first = min(max(round((1 - self.share) * anatomy.num_layers), 1), anatomy.num_layers - 1)
        key = Permute.drawn(anatomy.hidden_size, generator)
        offloaded = authorising(victim, first - 1, None, self.boundary, generator)
        for layer in range(first, anatomy.num_layers):
            offloaded |= locked(victim, layer, key)
        for name in anatomy.head_weights:
            if anatomy.shapes[name][-1] == anatomy.hidden_size:
                offloaded[name] = Offloaded(victim.weights[name], inputs=[key], transfers=())
        return Deployment(offloaded=offloaded)
