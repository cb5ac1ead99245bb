"""Queries and batches of token ids, and how a batch is packed or padded into a model's 2-D input."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby

import numpy as np
import torch
from torch import Tensor

from bench.models.device_policy import policy_for

LONGEST_ROW = 2048
"""The most tokens that are packed into a single row on a CPU. A row's mask grows with the square of its length."""
PINNED_BYTES = 2**24
"""The largest tensor that `upload` first copies to pinned memory, which PyTorch keeps for reuse."""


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
        return torch.from_numpy(np.fromiter(chain(*(query.ids for query in self.queries)), np.int64, self.tokens))

    @cached_property
    def positions(self) -> Tensor:
        """Each token's position within its own query."""
        return torch.from_numpy(_ranges([0] * len(self.queries), list(map(len, self.queries))))

    @property
    def before_answer(self) -> Tensor:
        """The indices of the tokens whose next token, `ids[index + 1]`, belongs to an answer."""
        starts = np.repeat([max(query.answer, 1) for query in self.queries], list(map(len, self.queries)))
        return (self.positions >= torch.from_numpy(starts)).nonzero()[:, 0] - 1


def _ranges(starts: Sequence[int], lengths: Sequence[int]) -> np.ndarray:
    """Concatenate the ranges that have these starts and lengths."""
    return np.arange(sum(lengths)) + np.repeat(np.add(starts, lengths) - np.cumsum(lengths), lengths)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to `device` without waiting for the device's queued work. The source may be changed at once."""
    if device.type == "cuda" and tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes <= PINNED_BYTES:
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)  # CUDA may make any other copy wait.
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


class Layout:
    """Arranges some of a batch's queries into `[rows, length]`, padded on the right. A row may hold several queries."""

    def __init__(self, batch: Batch, rows: list[list[int]], device: torch.device) -> None:
        self.lengths = [[len(batch.queries[query]) for query in row] for row in rows]
        filled, order = list(map(sum, self.lengths)), list(chain(*rows))
        self.shape = (len(rows), max(filled))
        self.in_order = order == list(range(len(batch.queries))) and min(filled) == max(filled)
        """Whether the rows hold the whole batch in its own order with no padding, so that nothing has to move."""
        starts = np.cumsum([0, *map(len, batch.queries)])[order].tolist()
        tokens = _ranges(starts, list(chain(*self.lengths)))
        slots = _ranges(range(0, len(rows) * self.shape[1], self.shape[1]), filled)
        laid = np.zeros((2, len(rows) * self.shape[1]), np.int64)
        laid[:, slots] = batch.ids.numpy()[tokens], batch.positions.numpy()[tokens]
        self.tokens, self._slots = upload(torch.from_numpy(np.stack([tokens, slots])), device)
        self.ids, positions = upload(torch.from_numpy(laid), device).unflatten(1, self.shape)
        # transformers starts a new sequence wherever the positions don't go up by one.
        self.positions = positions if any(len(row) > 1 for row in rows) else None

    def spread(self, flat: Tensor) -> Tensor:
        """Copy a `[batch tokens, ...]` tensor into this layout's `[rows, length, ...]`, padding with zeros."""
        if self.in_order:
            return flat.unflatten(0, self.shape).clone(memory_format=torch.contiguous_format)
        rows = flat.new_zeros(self.shape[0] * self.shape[1], *flat.shape[1:])
        return rows.index_copy(0, self._slots, flat.index_select(0, self.tokens)).unflatten(0, self.shape)

    def gather(self, rows: Tensor) -> Tensor:
        """Drop the padding from a `[rows, length, ...]` tensor, leaving one row for each of `self.tokens`."""
        flat = rows.reshape(self.shape[0] * self.shape[1], -1)
        return flat if self.in_order else flat.index_select(0, self._slots)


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

    if not policy_for(device).accelerator and batch.tokens <= LONGEST_ROW:  # `SegmentedMask` makes a long row cheap.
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
