"""Queries and batches of token ids, and how a batch is packed or padded into a model's 2-D input."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby

import torch
from torch import Tensor

LONGEST_ROW = 2048
"""The most tokens that are packed into a single row on a CPU. A row's mask grows with the square of its length."""
PASS_TOKENS = 1024
"""The default for the setting `pass_tokens`: the most tokens in one forward pass."""


@dataclass(frozen=True)
class Query:
    """One sequence of token ids to run through a model."""

    ids: tuple[int, ...]
    answer: int = 0
    """Where the dataset's answer starts in `ids`; 0 for plain text."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def answer_tokens(self) -> int:
        """The number of tokens that a loss is computed on. The first token is never one, since nothing precedes it."""
        return max(len(self.ids) - max(self.answer, 1), 0)


class Batch:
    """Queries that run together, without attending to each other.

    Every tensor that goes with a batch has one row for each token, query after query, with no padding.
    """

    def __init__(self, queries: Iterable[Query]) -> None:
        self.queries = tuple(queries)
        if not self.queries or not all(self.queries):
            raise ValueError("A batch needs at least one query, and each query at least one token.")
        self.tokens = sum(map(len, self.queries))

    @classmethod
    def group(cls, queries: Sequence[Query], size: int) -> list[Batch]:
        """Split the queries, in order, into batches of `size` queries."""
        return [cls(queries[start : start + size]) for start in range(0, len(queries), size)]

    def split(self, tokens: int) -> Iterator[Batch]:
        """Yield smaller batches of at most `tokens` tokens. A longer query gets a batch of its own."""
        piece: list[Query] = []
        held = 0
        for query in self.queries:
            if piece and held + len(query) > tokens:
                yield Batch(piece)
                piece, held = [], 0
            piece.append(query)
            held += len(query)
        yield Batch(piece)

    @cached_property
    def ids(self) -> Tensor:
        """The token ids of all queries, concatenated, on the CPU."""
        return torch.tensor([token for query in self.queries for token in query.ids])

    @cached_property
    def positions(self) -> Tensor:
        """Each token's position within its own query."""
        return torch.tensor([position for query in self.queries for position in range(len(query))])

    @property
    def before_answer(self) -> Tensor:
        """The indices of the tokens whose next token, `ids[index + 1]`, belongs to an answer."""
        starts = torch.tensor([max(query.answer, 1) for query in self.queries for _ in query.ids])
        return (self.positions >= starts).nonzero()[:, 0] - 1


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to `device` without waiting for the device's queued work.

    The non-blocking copy is safe because the source is not in pinned memory.
    """
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


class Layout:
    """Arranges some of a batch's queries into `[rows, length]`, padded on the right. A row may hold several queries."""

    def __init__(self, batch: Batch, rows: list[list[int]], device: torch.device) -> None:
        starts = [0, *accumulate(map(len, batch.queries))]
        filled = [[token for query in row for token in range(starts[query], starts[query + 1])] for row in rows]
        self.lengths = [[len(batch.queries[query]) for query in row] for row in rows]
        self.shape = (len(rows), max(map(len, filled)))
        tokens = torch.tensor([token for row in filled for token in row])
        slots = [number * self.shape[1] + column for number, row in enumerate(filled) for column in range(len(row))]
        self.tokens, self._slots = upload(tokens, device), upload(torch.tensor(slots), device)
        self.ids = self.spread(upload(batch.ids, device))
        # transformers starts a new sequence wherever the positions don't go up by one.
        self.positions = self.spread(upload(batch.positions, device)) if any(len(row) > 1 for row in rows) else None

    def spread(self, flat: Tensor) -> Tensor:
        """Arrange a `[batch tokens, ...]` tensor into this layout's `[rows, length, ...]`, padding with zeros."""
        rows = flat.new_zeros(self.shape[0] * self.shape[1], *flat.shape[1:])
        return rows.index_copy(0, self._slots, flat.index_select(0, self.tokens)).unflatten(0, self.shape)

    def gather(self, rows: Tensor) -> Tensor:
        """Drop the padding from a `[rows, length, ...]` tensor, leaving one row for each of `self.tokens`."""
        return rows.reshape(self.shape[0] * self.shape[1], -1).index_select(0, self._slots)


def lay_out(batch: Batch, pack: bool, hidden_size: int, device: torch.device, single: bool = False) -> list[Layout]:
    """Choose the layouts in which a batch runs, one for each forward pass.

    With `pack`, queries are packed into the rows of one layout. Otherwise each query has its own row, and queries of
    similar length share a layout, or all do if `single` is set.
    """
    lengths = [len(query) for query in batch.queries]
    longest_first = sorted(range(len(lengths)), key=lambda query: -lengths[query])
    if not pack:
        groups = groupby(longest_first, key=lambda query: single or (lengths[query] ** 2).bit_length())
        return [Layout(batch, [[query] for query in group], device) for _, group in groups]

    if device.type == "cpu" and batch.tokens <= LONGEST_ROW:  # On a CPU, `SegmentedMask` makes one long row cheap.
        return [Layout(batch, [longest_first], device)]

    def fill(count: int) -> list[list[int]]:
        rows: list[tuple[int, int, list[int]]] = [(0, number, []) for number in range(count)]
        for query in longest_first:
            used, number, row = rows[0]
            row.append(query)
            heapq.heapreplace(rows, (used + lengths[query], number, row))
        return [row for _, _, row in rows]

    def cost(rows: list[list[int]]) -> float:
        # A layer spends about 24 h^2 on each slot, and its attention 4 h on each pair of slots in a row.
        width = max(sum(lengths[query] for query in row) for row in rows)
        return len(rows) * width * (6 * hidden_size + width)

    most = min(len(lengths), -(-batch.tokens // max(lengths)))
    return [Layout(batch, min(map(fill, {*range(1, min(most, 16)), most}), key=cost), device)]
