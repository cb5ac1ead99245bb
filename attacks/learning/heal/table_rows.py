"""Refining a table's rows while the layers above it learn."""

import torch
from torch import Tensor, nn

from bench import Batch, NotApplicable, Part, Query, Replica, upload

from ...algebraic.table.attack import TEXT_TOKENS
from ...algebraic.table.survey import HUGE

SURVEYED = 2.0
"""How many outputs a table's row is worth, besides those of the ordinary text that the table was made from."""


class TableRows:
    """Keeps each embedding the running mean of its token's output, which learns a rare token faster than AdamW does.

    It raises `NotApplicable` unless the replica's `part` passes its embeddings on, perhaps scaled.
    """

    @torch.no_grad()
    def __init__(self, replica: Replica, part: Part, text: Tensor) -> None:
        self._embeddings = replica.weights[replica.anatomy.token_matrix]
        counts = text.bincount(minlength=len(self._embeddings))
        tokens = counts.topk(2).indices.tolist()
        moved = replica.run(part, Batch(Query((token,)) for token in tokens)).diff(dim=0)[0]
        given = self._embeddings[tokens[1]] - self._embeddings[tokens[0]]
        self._gain = moved.norm() / given.norm()
        if moved.shape != given.shape or not (moved - self._gain * given).norm() < 0.02 * moved.norm():
            raise NotApplicable("the embeddings are no table of the part's outputs")
        counts = upload(SURVEYED + counts * (TEXT_TOKENS / len(text)), replica.device)
        self._counts = nn.Parameter(counts, requires_grad=False)
        self._start = -1 if replica.start is None else replica.start
        self._pending: dict[Batch, tuple[Tensor, Tensor, Tensor]] = {}

    def note(self, batch: Batch, output: Tensor, wanted: Tensor, counted: Tensor) -> None:
        """Keep the errors of the `counted` tokens until the optimiser's next step. A huge state tells of no token."""
        in_place = upload((batch.positions == 0) == (batch.ids == self._start), output.device)
        usual = (counted & in_place & (wanted.norm(dim=-1) <= HUGE * output.norm(dim=-1))).float()
        self._pending[batch] = (upload(batch.ids, output.device), usual, usual[:, None] * (wanted - output))

    def attach(self, optimizer: torch.optim.Optimizer) -> None:
        """Move the rows after each of the optimiser's steps. As parameters of it, they are in its checkpoints."""
        optimizer.add_param_group({"params": [self._embeddings, self._counts]})
        optimizer.register_step_post_hook(lambda *_: self._move())

    @torch.no_grad()
    def _move(self) -> None:
        if self._pending:
            ids, usual, errors = map(torch.cat, zip(*self._pending.values(), strict=True))
            if self._start >= 0:  # Its state has no noise, and all later layers rely on it, so it is corrected in full.
                self._counts[self._start].zero_()
            self._counts.index_add_(0, ids, usual)
            counts = self._counts.index_select(0, ids).clamp_min(1)
            self._embeddings.index_add_(0, ids, errors / (self._gain * counts[:, None]))
            self._pending.clear()
