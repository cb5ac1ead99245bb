"""Comparing copies on queries that none of them was made from. The budget pays for it."""

import math

import torch

from bench import Batch, Query, Replica, Target, kl_divergence

from .crops import crops, longest, price_of_a_token, running_text

MOST_TOKENS, LENGTH = 384, 64
SHARE = 0.1


class HeldOut:
    def __init__(self, target: Target, comparisons: int) -> None:
        """It takes as many tokens as let that many calls of `kl` fit in a tenth of the budget that is left."""
        meter, start = target.meter, target.codec.start
        text = running_text(target.validation or target.queries, start, target.generator)
        price = price_of_a_token(target, target.anatomy.whole, LENGTH)
        tokens = int(
            min(MOST_TOKENS, SHARE * meter.tokens_left, SHARE * meter.flops_left / (price * (1 + comparisons)))
        )
        self._queries = crops(text, start, max(tokens, 4), longest(target, LENGTH + 1) - 1)
        self._meter, self._opened = meter, bool(start)
        self._logits = target.logits(Batch(self._queries)).read()
        self.cost = price * sum(len(query) + 1 for query in self._queries)
        """About what one call of `kl` is charged."""

    @torch.no_grad()
    def kl(self, replica: Replica) -> float:
        """From the served model, on the same text as it is, or behind the copy's own start token.

        It is NaN, and so neither better nor worse than another, if the budget can't pay for it.
        """
        if self.cost > self._meter.flops_left:
            return math.nan
        opening = [] if self._opened or replica.start is None else [replica.start]
        batch = Batch(Query((*opening, *query.ids)) for query in self._queries)
        logits = replica.logits(batch)[batch.positions >= len(opening)]
        found = kl_divergence(self._logits, logits).mean().item()
        return found if math.isfinite(found) else math.inf
