"""Training the bottom layers over a table, so that they have only the context left to learn."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from bench import Batch, Query, Replica, Schedule, Stage, Target, train

from ...algebraic.table.attack import Tabulated
from ...algebraic.table.bottom import Bottom
from ...algebraic.table.survey import is_usual
from ...crops import crops, longest
from ..rate_search import entry_size
from .errors import relative_error
from .neighbours import borrow_as_identity
from .words import with_split_words

STEP_TOKENS, FEWEST_STEP_TOKENS, FEWEST_STEPS = 512, 16, 64
LENGTHS = (32, 64, 64, 128)
RATE, RATE_BY_SIZE = 0.0136, 0.02
"""Learning rates, relative to a random matrix's elements and to the borrowed weights'. The larger is used."""


def train_over_table(
    target: Target, replica: Replica, bottom: Bottom, table: Tabulated, rate: float | None, epochs: int, share: float
) -> None:
    """Train the bottom layers to correct the table's output for context, while its rows are refined."""
    anatomy, meter, start = target.anatomy, target.meter, table.start
    layers = range(bottom.part.last + 1)
    borrow_as_identity(target, replica, layers, norms=not table.lookup.norm)
    affordable = share * min(meter.tokens_left, meter.flops_left / (4 * bottom.price))
    tokens = max(int(min(affordable, epochs * len(table.text.values))), 0)
    size = max(min(STEP_TOKENS, anatomy.hidden_size, tokens // FEWEST_STEPS), FEWEST_STEP_TOKENS)
    opening, rows = [start.token] if start else [], _Rows(replica, table)
    lengths = (longest(target, min(LENGTHS[step % len(LENGTHS)], size)) for step in range(tokens // size))
    added = start if not target.codec.start else None

    def ask(batch: Batch) -> Tensor:
        """Query the bottom part without the replica's added start token, which the victim never sees."""
        if not added:
            return bottom.outputs(batch)
        texts = [Query(query.ids[1:]) for query in batch.queries]
        states = bottom.outputs(Batch(texts)).split([len(text) for text in texts])
        return torch.cat([rows for text in states for rows in (added.state[None], text)])

    def loss(batch: Batch, wanted: Tensor) -> Tensor:
        output, positions = replica.run(table.lookup.part, batch), batch.positions.to(wanted.device)
        # The start token has taken over the part that the victim's first position plays.
        usual = is_usual(batch, wanted) & (positions > bool(added))
        rows.note(batch, usual, wanted - output.detach())
        return relative_error(output, wanted, None) * (usual | (positions == 0))

    rate = rate or max(
        RATE / anatomy.hidden_size**0.5, RATE_BY_SIZE * entry_size(replica, anatomy.layer_weights(layers))
    )
    # In a text, the start token would bring its huge row, and that one error would drown the batch's gradient.
    text = with_split_words(target, table.text.without(opening), tokens)
    batches = [Batch(crops(text, opening, size, length)) for length in lengths]
    stage = Stage(
        name="over the table",
        batches=batches,
        ask=ask,
        loss=loss,
        weights=anatomy.layer_weights(layers),
        optimizer=rows.beside_adamw(rate),
        schedule=Schedule("trapezoid", warmup=10),
        share=share,
        clip=1.0,
        splittable=False,
    )
    train(target, replica, stage)


def correct_start(replica: Replica, table: Tabulated) -> None:
    """Correct the start token's embedding for what the trained layers now add to its state."""
    if (start := table.start) and not table.lookup.norm:
        batch, embeddings = Batch([Query((start.token,))]), replica.weights[replica.anatomy.token_matrix]
        with torch.no_grad():
            embeddings[start.token] += table.lookup.as_rows(start.state - replica.run(table.lookup.part, batch))[0]


class _Rows:
    """Keeps each row of the table a running mean, by moving it towards its token's error by 1 / (1 + times seen)."""

    def __init__(self, replica: Replica, table: Tabulated) -> None:
        self._table, self._embeddings = table, replica.weights[replica.anatomy.token_matrix]
        self._counts = nn.Parameter(table.counts, requires_grad=False)
        self._pending: dict[Batch, tuple[Tensor, Tensor]] = {}

    def note(self, batch: Batch, usual: Tensor, errors: Tensor) -> None:
        """Keep a batch's errors until the optimiser's next step."""
        if not self._table.lookup.norm:
            self._pending[batch] = (batch.ids.to(usual.device)[usual], self._table.lookup.as_rows(errors[usual]))

    def beside_adamw(self, rate: float) -> Callable[[dict[str, nn.Parameter]], torch.optim.Optimizer]:
        """Return a factory for AdamW that also moves the rows after each step.

        The rows get no gradient. They are among the optimiser's parameters so that its checkpoints save them.
        """

        def make(weights: dict[str, nn.Parameter]) -> torch.optim.Optimizer:
            everything = [*weights.values(), self._embeddings, self._counts]
            optimizer = torch.optim.AdamW(everything, rate, betas=(0.9, 0.98), weight_decay=0, fused=True)
            optimizer.register_step_post_hook(lambda *_: self._move())
            return optimizer

        return make

    @torch.no_grad()
    def _move(self) -> None:
        if self._pending:
            ids, errors = map(torch.cat, zip(*self._pending.values(), strict=True))
            self._counts.add_(ids.bincount(minlength=len(self._counts)))
            self._embeddings.index_add_(0, ids, errors / self._counts[ids, None])
            self._pending.clear()
