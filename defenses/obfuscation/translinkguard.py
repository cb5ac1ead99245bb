from bench import Context, Deployment, Offloaded, Permute, Victim

from .linear import Offloading
from .locking import authorising, locked


class TransLinkGuard(Offloading):
    """Lock each layer with a permutation of its own. After each MLP, the enclave applies the next layer's.

    Our reading of Li et al., "TransLinkGuard" (ACM Multimedia 2024, arXiv 2404.11121).
    """

    name = "translinkguard"
    paper = "Li et al., TransLinkGuard (ACM Multimedia 2024, arXiv 2404.11121)"
    claim = "A thief gains about as little as from a black box, at a negligible cost in the enclave."

    def protect(self, victim: Victim, context: Context) -> Deployment:
        offloaded: dict[str, Offloaded] = {}
        for layer in range(victim.anatomy.num_layers):
            key = Permute.drawn(victim.anatomy.hidden_size, context.generator)
            offloaded |= locked(victim, layer, key) | authorising(victim, layer, key, self.boundary, context.generator)
        return Deployment(offloaded=offloaded)
