"""Asking a bottom part about every token, and taking each token's mean output."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from bench import Batch, Query, Target

from ...crops import Cycle, commonest_first, crops
from ..least_squares import predict_rows
from .bottom import Bottom
from .lookup import Lookup

TEXT_SHARE = 1 / 4
"""The largest share of the tokens that goes to ordinary text, in which common tokens appear in their usual contexts."""
CONTEXT_SHARE = 1 / 8
"""How much ordinary text opens a query of rare tokens."""
HUGE = 3.0
"""A state over this many times the median's norm marks a place to attend to, and says nothing of its token."""
BATCH_TOKENS = 1024
"""That median is taken over this many tokens, on any device."""
FEWEST_PAIRS = 32
NOISY = 3.0
"""The ridge penalty of a fit in which each row is a single output."""


def is_usual(batch: Batch, states: Tensor) -> Tensor:
    """Mark the states that count towards their token's row: those that are neither first in a query nor huge."""
    norms = states.norm(dim=-1)
    return (batch.positions.to(states.device) > 0) & (norms <= HUGE * norms.median())


class _Sums:
    """Running sums and counts of each token's outputs, less their positions' offsets."""

    def __init__(self, lookup: Lookup, width: int) -> None:
        self.totals = lookup.offsets.new_zeros(len(lookup.original), width)
        self.counts = lookup.offsets.new_zeros(len(lookup.original))

    def means(self) -> Tensor:
        return self.totals / self.counts.clamp_min(1)[:, None]


class Survey:
    """Queries the bottom part about as many tokens as the budget allows, and estimates each token's mean output."""

    def __init__(self, target: Target, bottom: Bottom, lookup: Lookup, text: Cycle) -> None:
        self._target, self._bottom, self._lookup, self._text = target, bottom, lookup, text
        self._in_text, self._shuffled = (_Sums(lookup, target.anatomy.hidden_size) for _ in range(2))

    @property
    def counts(self) -> Tensor:
        """How many outputs in ordinary text each token's row is worth."""
        return self._in_text.counts + self._shuffled_counts

    @property
    def _shuffled_counts(self) -> Tensor:
        """How many outputs each token's shuffled queries are worth. Its embedding's prediction counts as one more."""
        return self._shuffled.counts + (self._shuffled.counts > 0)

    def ask(self, tokens: int, most_text: int, twice: bool) -> None:
        """Query ordinary text, and then the shuffled vocabulary, or as many of its commonest unseen tokens as fit.

        With `twice`, the remaining tokens go to the commonest again, now each behind a token of ordinary text.
        """
        target, length, start = self._target, len(self._lookup.offsets), self._target.codec.start
        plain = crops(self._text, start, min(most_text, max(int(TEXT_SHARE * tokens), 2 + len(start))), length)
        self._note(plain, length)
        context = len(start) + max(int(CONTEXT_SHARE * length), 1)
        order, room = commonest_first(target, self._text), (tokens - sum(map(len, plain))) // length
        if room * (length - context) < len(order):
            order = order[self.counts.cpu()[order] == 0]
        room -= self._ask_shuffled(order, room, context, 1)
        if twice:
            self._ask_shuffled(order, room, context, 2)

    def _ask_shuffled(self, order: Tensor, room: int, context: int, stride: int) -> int:
        """Put the first tokens of `order` in every `stride`th place of up to `room` queries. Returns their number."""
        each = (len(self._lookup.offsets) - context) // stride
        if room < 1 or each < 1 or not len(wanted := order[: room * each]):
            return 0
        queries = []
        for run in wanted[torch.randperm(len(wanted), generator=self._target.generator)].split(each):
            length = context + stride * len(run)
            ids = list(crops(self._text, self._target.codec.start, length, length)[0].ids)
            ids[context + stride - 1 :: stride] = run.tolist()
            queries.append(Query(tuple(ids)))
        self._note(queries, context, stride)
        return len(queries)

    def _note(self, queries: list[Query], context: int, stride: int = 1) -> None:
        """Run the queries and add their outputs to the sums. The first `context` tokens of each are ordinary text."""
        for batch in Batch(queries).split(BATCH_TOKENS) if queries else ():
            states = self._bottom.outputs(batch)
            ids, positions = batch.ids.to(states.device), batch.positions.to(states.device)
            usual, placed = is_usual(batch, states), (positions >= context) & ((positions - context + 1) % stride == 0)
            for sums, own in ((self._in_text, positions < context), (self._shuffled, placed)):
                taken = usual & own
                sums.totals.index_add_(0, ids[taken], states[taken] - self._lookup.offsets[positions[taken]])
                sums.counts += ids[taken].bincount(minlength=len(sums.counts))

    def rows(self) -> Tensor:
        """Return each token's mean output. An unseen token's output is predicted from its embedding."""
        counts = self.counts
        rows = self._as_in_text().mul_(self._shuffled_counts[:, None]).add_(self._in_text.totals)
        rows /= counts.clamp_min(1)[:, None]
        (seen,), (unseen,) = (counts > 0).nonzero(as_tuple=True), (counts == 0).nonzero(as_tuple=True)
        # The unseen tokens are rare, so they are fitted on the rarest that were seen.
        rarest_first = seen[counts[seen].argsort(stable=True)]
        rows[unseen] = predict_rows(self._target.meter, rows, self._lookup.original, rarest_first, unseen)
        return rows

    def _as_in_text(self) -> Tensor:
        """Correct the outputs seen among shuffled tokens to what they would be in ordinary text.

        The correction is fitted on the tokens that were seen both ways. The part of an output that its embedding
        predicts has little noise, so it gets a weight of its own.
        """
        odd, usual, counts = self._shuffled.means(), self._in_text.means(), self._in_text.counts
        (asked,) = (self._shuffled.counts > 0).nonzero(as_tuple=True)
        if len(both := asked[counts[asked] > 0]) < FEWEST_PAIRS:
            return odd
        meter, everything = self._target.meter, torch.arange(len(odd), device=odd.device)
        both = both[counts[both].argsort(stable=True)]
        asked = asked[torch.randperm(len(asked), generator=self._target.generator).to(asked.device)]
        smooth = predict_rows(meter, odd, normalize(self._lookup.original), asked, everything)
        rough = odd.sub_(smooth)
        parts = torch.stack([(rows[both] - rows[both].mean(0)).flatten() for rows in (smooth, rough, usual)]).double()
        trust = (torch.linalg.pinv(parts[:2] @ parts[:2].T, rtol=1e-8) @ (parts[:2] @ parts[2])).tolist()
        kept = rough.mul_(trust[1]).add_(smooth, alpha=trust[0])
        return kept + predict_rows(meter, usual.sub_(kept), kept, both, everything, NOISY)
