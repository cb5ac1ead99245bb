"""Asking a bottom part about every token, and taking each token's mean output."""

import torch
from torch import Tensor

from bench import Batch, Query, Target

from ...crops import Cycle, commonest_first, crops
from ..least_squares import predict_rows
from .bottom import Bottom
from .lookup import Lookup

TEXT_SHARE = 1 / 4
"""The most of the tokens that go to ordinary text, in which common tokens meet their usual contexts."""
CONTEXT_SHARE = 1 / 8
"""Of a query of rare tokens, the opening that is ordinary text."""
HUGE = 3.0
"""A state over this many times the median's norm marks a place to attend to, and says nothing of its token."""
FEWEST_PAIRS = 32
NOISY = 3.0
"""The ridge penalty of a fit in which each row is a single output."""


def is_usual(batch: Batch, states: Tensor) -> Tensor:
    """Which states count towards their token's row: neither a first position's nor a huge one."""
    norms = states.norm(dim=-1)
    return (batch.positions.to(states.device) > 0) & (norms <= HUGE * norms.median())


class _Sums:
    """Of each token's outputs, less their positions' offsets."""

    def __init__(self, lookup: Lookup, width: int) -> None:
        self.totals = lookup.offsets.new_zeros(len(lookup.original), width)
        self.counts = lookup.offsets.new_zeros(len(lookup.original))

    def means(self) -> Tensor:
        return self.totals / self.counts.clamp_min(1)[:, None]


class Survey:
    def __init__(self, target: Target, bottom: Bottom, lookup: Lookup, text: Cycle) -> None:
        self._target, self._bottom, self._lookup, self._text = target, bottom, lookup, text
        self._in_text, self._shuffled = (_Sums(lookup, target.anatomy.hidden_size) for _ in range(2))

    @property
    def counts(self) -> Tensor:
        """How often each token has been seen."""
        return self._in_text.counts + self._shuffled.counts

    def ask(self, tokens: int, most_text: int) -> None:
        """Ordinary text first. Then all tokens, shuffled, or if that is too dear the commonest that it lacked."""
        target, length, start = self._target, len(self._lookup.offsets), self._target.codec.start
        plain = crops(self._text, start, min(most_text, max(int(TEXT_SHARE * tokens), 2 + len(start))), length)
        self._note(plain, length)
        context = len(start) + max(int(CONTEXT_SHARE * length), 1)
        order = commonest_first(target, self._text)
        room = (tokens - sum(map(len, plain))) // length * (length - context)
        wanted = order if room >= len(order) else order[self.counts.cpu()[order] == 0][:room]
        shuffled = wanted[torch.randperm(len(wanted), generator=target.generator)]
        runs = [run.tolist() for run in shuffled.split(length - context) if len(run)]
        self._note([Query((*crops(self._text, start, context, context)[0].ids, *run)) for run in runs], context)

    def _note(self, queries: list[Query], context: int) -> None:
        """The first `context` tokens of each query are ordinary text."""
        for batch in self._target.passes(Batch(queries)) if queries else ():
            states = self._bottom.outputs(batch)
            ids, positions = batch.ids.to(states.device), batch.positions.to(states.device)
            usual = is_usual(batch, states)
            for sums, own in ((self._in_text, positions < context), (self._shuffled, positions >= context)):
                taken = usual & own
                sums.totals.index_add_(0, ids[taken], states[taken] - self._lookup.offsets[positions[taken]])
                sums.counts += ids[taken].bincount(minlength=len(sums.counts))

    def rows(self) -> Tensor:
        """Each token's mean output. That of a token that wasn't seen is predicted from its embedding."""
        counts = self.counts
        rows = self._as_in_text().mul_(self._shuffled.counts[:, None]).add_(self._in_text.totals)
        rows /= counts.clamp_min(1)[:, None]
        (seen,), (unseen,) = (counts > 0).nonzero(as_tuple=True), (counts == 0).nonzero(as_tuple=True)
        # The unseen tokens are rare, so they are fitted on the rarest that were seen.
        rarest_first = seen[counts[seen].argsort(stable=True)]
        rows[unseen] = predict_rows(self._target.meter, rows, self._lookup.original, rarest_first, unseen)
        return rows

    def _as_in_text(self) -> Tensor:
        """Among shuffled tokens an output is shifted and noisy. The tokens that were seen both ways show how."""
        odd, usual, counts = self._shuffled.means(), self._in_text.means(), self._in_text.counts
        (both,) = ((counts > 0) & (self._shuffled.counts > 0)).nonzero(as_tuple=True)
        if len(both) < FEWEST_PAIRS:
            return odd
        both = both[counts[both].argsort(stable=True)]
        given, wanted = (rows[both] - rows[both].mean(0) for rows in (odd, usual))
        kept = float((given * wanted).sum() / given.square().sum().clamp_min(1e-30))
        everything = torch.arange(len(odd), device=odd.device)
        return kept * odd + predict_rows(self._target.meter, usual.sub_(odd, alpha=kept), odd, both, everything, NOISY)
