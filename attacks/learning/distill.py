import logging
from typing import Any, Literal, get_args

from pydantic import model_validator

from bench import Replica, Target, train

from .finetune import FTAll

log = logging.getLogger(__name__)

Size = Literal["51k", "100k", "200k", "300k", "500k"]
LARGEST = 500


class Distill(FTAll):
    """`ft-all` on one of the SOLID paper's five query mixes, which hold from 51,000 to 500,000 samples.

    Huang et al., "A Middle Path for On-Premises LLM Deployment", Table 6. Each of its columns is one `size`, as in
    the config `solid-table6`. For recovery against cost, repeat `--budget`.
    """

    name = "distill"
    version = 2

    size: Size = "500k"
    """Which of the paper's mixes to train on."""
    paper_mixes: bool = True
    """If false, a share of the run's own queries stands in for the mix. The largest `size` takes them all."""

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, params: dict[str, Any]) -> dict[str, Any]:
        """Read a config for version 1, which trained a copy on each of `sizes` and was scored on the largest."""
        kept = {name: value for name, value in params.items() if name not in ("sizes", "scale")}
        if len(kept) < len(params):
            log.warning(
                "distill trains on the largest of `sizes` alone, and ignores `scale`. Give `size` and --budget."
            )
        sizes = given if isinstance(given := params.get("sizes"), list) else [given]
        order = {size: place for place, size in enumerate(get_args(Size))}
        largest = max(sizes, key=lambda size: order.get(str(size), len(order)), default=None)  # A wrong one is refused.
        return {"size": largest, **kept} if "sizes" in params else kept

    def mixes(self) -> dict[str, float]:
        return {f"solid-{self.size}": 1.0} if self.paper_mixes else {}

    def run(self, target: Target) -> Replica:
        share = int(self.size.removesuffix("k")) / LARGEST
        own = target.queries[: max(round(share * len(target.queries)), 1)]
        queries = target.mix(f"solid-{self.size}") if self.paper_mixes else own
        replica = target.replica(self.init)
        if target.secured:  # Otherwise the customer has the model already.
            train(target, replica, self.stage(target, replica, queries))
        return replica
