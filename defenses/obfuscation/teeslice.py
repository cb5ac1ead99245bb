import torch
from pydantic import PositiveInt
from torch import Tensor

from bench import Context, Deployment, LowRank, NotApplicable, Offloaded, Victim, matrices, upright

from .linear import Offloading


class TEESlice(Offloading):
    """Give the GPU the public base, and keep the tuning in the enclave as a low-rank update.

    Our reading of Zhang et al., "No Privacy Left Outside" (IEEE S&P, 2024), whose victims are trained that way. An
    adapter is held exactly. Of any other tuning it serves each matrix's change cut to `rank`, and the base's other
    weights, which costs utility.
    """

    name = "teeslice"
    paper = "Zhang et al., No Privacy Left Outside (IEEE S&P 2024, arXiv 2310.07152)"
    claim = "It protects as well as securing the whole model, at a tenth of the cost."

    rank: PositiveInt = 32
    """The rank to which a matrix's change is cut, unless it has a low rank already."""

    def protect(self, victim: Victim, context: Context) -> Deployment:
        if (base := victim.base) is None:
            raise NotApplicable("it needs the public model that the victim was tuned from; name one with --base")
        products, offloaded, exact = matrices(victim), {}, True
        changed = [name for name in base if not torch.equal(base[name], victim.weights[name])]
        for name in (name for name in changed if name in products):
            frozen = upright(victim.anatomy, name, base[name])
            left, right, whole = self.factors(products[name], frozen)
            # The mask takes the update away again, so the release is the base.
            served = products[name] if whole else (frozen.float() + left @ right).to(frozen.dtype)
            exact &= whole
            offloaded[name] = Offloaded(served, mask=LowRank(-left, right), boundary=self.boundary)
            offloaded[name].public = frozen.contiguous()  # To the last bit, or its rounding would show the update.
        others = [name for name in changed if name not in products]
        if exact:
            return Deployment(secured=others, offloaded=offloaded)
        return Deployment(rewritten={name: base[name] for name in others}, offloaded=offloaded)

    def factors(self, tuned: Tensor, frozen: Tensor) -> tuple[Tensor, Tensor, bool]:
        """Return two low-rank factors of the tuning's change to a matrix, and whether they hold all of it."""
        left, sizes, right = torch.linalg.svd(tuned.float() - frozen.float(), full_matrices=False)
        rounding = torch.finfo(tuned.dtype).eps * tuned.float().std() * sum(side**0.5 for side in tuned.shape)
        rank = max(int((sizes > rounding).sum()), 1)
        kept = rank if rank <= len(sizes) // 2 else min(rank, self.rank)
        return left[:, :kept] * sizes[:kept], right[:kept].clone(), kept == rank
