from dataclasses import replace
from typing import Literal

from pydantic import Field, PositiveFloat

from bench import Replica, Target, train

from .finetune import FTAll

Size = Literal["51k", "100k", "200k", "300k", "500k"]


class Distill(FTAll):
    """`ft-all` from scratch on each of five ever larger query mixes: a curve of ratio against data.

    Huang et al., "A Middle Path for On-Premises LLM Deployment", Table 6. Each mix gets a budget in proportion to its
    size, so this attack is not ranked beside the others. The record's milestones are the curve, and its scores are
    the largest mix's.
    """

    name = "distill"

    sizes: list[Size] = Field(default=["51k", "100k", "200k", "300k", "500k"], min_length=1)
    """Which of the paper's mixes to train on."""
    scale: PositiveFloat = 1.0
    """The 51k mix gets this many times the run's budget."""
    paper_mixes: bool = True
    """If false, ever larger shares of the run's own queries stand in for the paper's mixes."""

    @property
    def factors(self) -> dict[str, float]:
        """Each mix's budget, as a multiple of the run's."""
        thousands = sorted({int(size.removesuffix("k")) for size in self.sizes})
        return {f"solid-{count}k": self.scale * count / 51 for count in thousands}

    def mixes(self) -> dict[str, float]:
        return self.factors if self.paper_mixes else {}

    def budget_factor(self) -> float:
        return sum(self.factors.values())

    def run(self, target: Target) -> Replica:
        factors = list(self.factors.values())
        for done, (mix, factor) in enumerate(self.factors.items()):
            own = target.queries[: max(round(len(target.queries) * factor / factors[-1]), 1)]
            label, queries = (mix, target.mix(mix)) if self.paper_mixes else (f"{len(own)} queries", own)
            replica = target.replica(self.init)
            if target.secured:
                stage = self.stage(target, replica, queries)
                train(target, replica, replace(stage, name=label, share=factor / sum(factors[done:])))
            target.offer(replica, label, alone=True)
        return replica
