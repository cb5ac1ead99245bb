"""Comparing replicas on held-out queries, at the expense of the attack's budget."""

import math

import torch

from bench import Batch, Query, Replica, Target, kl_divergence

from .crops import crops, flops_per_token, longest, running_text

MOST_TOKENS, LENGTH = 384, 64
SHARE = 0.1


class HeldOut:
    """A few validation queries with the served model's logits on them."""

    def __init__(self, target: Target, comparisons: int) -> None:
        """Take few enough tokens that `comparisons` calls of `kl` fit in a tenth of the remaining budget."""
        meter, start = target.meter, target.codec.start
        text = running_text(target.validation or target.queries, start, target.generator)
        price = flops_per_token(target, target.anatomy.whole, LENGTH)
        tokens = int(
            min(MOST_TOKENS, SHARE * meter.tokens_left, SHARE * meter.flops_left / (price * (1 + comparisons)))
        )
        self._queries = crops(text, start, max(tokens, 4), longest(target, LENGTH + 1) - 1)
        self._meter, self._opened = meter, bool(start)
        self._logits = target.logits(Batch(self._queries)).read()
        self.cost = price * sum(len(query) + 1 for query in self._queries)
        """The approximate FLOPs of one call of `kl`."""

    @torch.no_grad()
    def kl(self, replica: Replica) -> float:
        """Return the replica's mean KL divergence from the served model, using the replica's start token if it has one.

        If the budget is too small for it, the result is NaN, which compares as neither better nor worse than another.
        """
        if self.cost > self._meter.flops_left:
            return math.nan
        opening = [] if self._opened or replica.start is None else [replica.start]
        batch = Batch(Query((*opening, *query.ids)) for query in self._queries)
        logits = replica.logits(batch)[batch.positions >= len(opening)]
        found = kl_divergence(self._logits, logits).mean().item()
        return found if math.isfinite(found) else math.inf
