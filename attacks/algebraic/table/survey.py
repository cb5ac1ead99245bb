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


def is_usual(batch: Batch, states: Tensor) -> Tensor:
    """Which states count towards their token's row: neither a first position's nor a huge one."""
    norms = states.norm(dim=-1)
    return (batch.positions.to(states.device) > 0) & (norms <= HUGE * norms.median())


class Survey:
    def __init__(self, target: Target, bottom: Bottom, lookup: Lookup, text: Cycle) -> None:
        self._target, self._bottom, self._lookup, self._text = target, bottom, lookup, text
        self._sums = lookup.offsets.new_zeros(len(lookup.original), target.anatomy.hidden_size)
        self.counts = lookup.offsets.new_zeros(len(lookup.original))
        """How often each token has been seen."""

    def ask(self, tokens: int, most_text: int) -> None:
        """Ordinary text first. Then the tokens that it lacked, shuffled: the commonest, if not all can be afforded."""
        target, length, start = self._target, len(self._lookup.offsets), self._target.codec.start
        plain = crops(self._text, start, min(most_text, max(int(TEXT_SHARE * tokens), 2 + len(start))), length)
        self._note(plain)
        context = len(start) + max(int(CONTEXT_SHARE * length), 1)
        order = commonest_first(target, self._text)
        room = (tokens - sum(map(len, plain))) // length * (length - context)
        unseen = order[self.counts.cpu()[order] == 0][:room]
        shuffled = unseen[torch.randperm(len(unseen), generator=target.generator)]
        runs = [run.tolist() for run in shuffled.split(length - context) if len(run)]
        self._note([Query((*crops(self._text, start, context, context)[0].ids, *run)) for run in runs])

    def _note(self, queries: list[Query]) -> None:
        for batch in self._target.passes(Batch(queries)) if queries else ():
            states = self._bottom.outputs(batch)
            ids, positions = batch.ids.to(states.device), batch.positions.to(states.device)
            usual = is_usual(batch, states)
            self._sums.index_add_(0, ids[usual], states[usual] - self._lookup.offsets[positions[usual]])
            self.counts += ids[usual].bincount(minlength=len(self.counts))

    def rows(self) -> Tensor:
        """Each token's mean output. That of a token that wasn't seen is predicted from its embedding."""
        rows = self._sums / self.counts.clamp_min(1)[:, None]
        (seen,), (unseen,) = (self.counts > 0).nonzero(as_tuple=True), (self.counts == 0).nonzero(as_tuple=True)
        # The unseen tokens are rare, so they are fitted on the rarest that were seen.
        rarest_first = seen[self.counts[seen].argsort(stable=True)]
        rows[unseen] = predict_rows(self._target.meter, rows, self._lookup.original, rarest_first, unseen)
        return rows
