"""Cutting short queries from the text of the run's queries, without their templates."""

from collections.abc import Sequence
from itertools import pairwise, takewhile

import torch
from torch import Tensor

from bench import Batch, Part, Query, Target


class Cycle:
    """An endless stream of token ids, which starts again at the first when it runs out."""

    def __init__(self, values: Tensor) -> None:
        self.values, self._next = values, 0

    def take(self, count: int) -> Tensor:
        """Return the next `count` values."""
        return self.values[(self.skip(count) + torch.arange(count)) % len(self.values)]

    def skip(self, count: int) -> int:
        """Move past the next `count` values, and return the place of the first."""
        self._next += count
        return self._next - count

    def without(self, unwanted: Sequence[int]) -> "Cycle":
        """Return a stream that continues from this one's position and skips the unwanted values."""
        rest = self.values.roll(-self._next)
        return Cycle(rest[~torch.isin(rest, rest.new_tensor(unwanted))])

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """Draw values at random, without moving the stream on."""
        return self.values[torch.randint(len(self.values), (count,), generator=generator)]


def running_text(queries: Sequence[Query], start: list[int], generator: torch.Generator) -> Cycle:
    """Join the queries into one shuffled stream, in which a prefix that several share appears once."""
    rests = []
    for before, ids in pairwise([tuple(start), *sorted(query.ids for query in queries)]):
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(before, ids, strict=False))
        rests.append(ids[len(list(shared)) :])
    order = torch.randperm(len(rests), generator=generator).tolist()
    return Cycle(torch.tensor([token for place in order for token in rests[place]]))


def longest(target: Target, wanted: int) -> int:
    """Cap a query length at the model's context length."""
    return min(wanted, getattr(target.anatomy.config, "max_position_embeddings", None) or wanted)


def crops(text: Cycle, opening: Sequence[int], tokens: int, length: int) -> list[Query]:
    """Cut at most `tokens` tokens from the text, as queries of `length` tokens that each start with `opening`."""
    lengths = (min(length, left) for left in range(tokens, 0, -length))
    return [Query((*opening, *text.take(n - len(opening)).tolist())) for n in lengths if n > len(opening)]


def flops_per_token(target: Target, part: Part, length: int) -> float:
    """Return the FLOPs of one token's forward pass through a part, in a query of this length."""
    return target.flops(part, Batch([Query((0,) * length)])) / length


def vocabulary(target: Target) -> int:
    """Count the tokens that both the tokenizer and the model's embeddings have."""
    return min(len(target.codec.tokenizer), target.anatomy.config.vocab_size)


def commonest_first(target: Target, text: Cycle) -> Tensor:
    """Sort all token ids by how often the text has them.

    Those that the text lacks keep the tokenizer's order, which is roughly by frequency too.
    """
    counts = text.values.bincount(minlength=vocabulary(target))
    return counts[: vocabulary(target)].argsort(descending=True, stable=True)
