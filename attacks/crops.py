"""Queries cut from the query text, with its templates left out."""

from collections.abc import Sequence
from itertools import pairwise, takewhile

import torch
from torch import Tensor

from bench import Batch, Part, Query, Target


class Cycle:
    """Values in turn, and then again from the first."""

    def __init__(self, values: Tensor) -> None:
        self.values, self._next = values, 0

    def take(self, count: int) -> Tensor:
        self._next += count
        return self.values[torch.arange(self._next - count, self._next) % len(self.values)]

    def without(self, unwanted: Sequence[int]) -> "Cycle":
        """It goes on from where this one stands."""
        rest = self.values.roll(-self._next)
        return Cycle(rest[~torch.isin(rest, rest.new_tensor(unwanted))])

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        return self.values[torch.randint(len(self.values), (count,), generator=generator)]


def running_text(queries: Sequence[Query], start: list[int], generator: torch.Generator) -> Cycle:
    """The queries as one shuffled stream, in which an opening that several share appears once."""
    rests = []
    for before, ids in pairwise([tuple(start), *sorted(query.ids for query in queries)]):
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(before, ids, strict=False))
        rests.append(ids[len(list(shared)) :])
    order = torch.randperm(len(rests), generator=generator).tolist()
    return Cycle(torch.tensor([token for place in order for token in rests[place]]))


def longest(target: Target, wanted: int) -> int:
    """`wanted`, or less if the model might not read so many tokens."""
    return min(wanted, getattr(target.anatomy.config, "max_position_embeddings", None) or wanted)


def crops(text: Cycle, opening: Sequence[int], tokens: int, length: int) -> list[Query]:
    """Queries of `length` tokens and perhaps a shorter one, each behind `opening`, that hold at most `tokens`."""
    lengths = (min(length, left) for left in range(tokens, 0, -length))
    return [Query((*opening, *text.take(n - len(opening)).tolist())) for n in lengths if n > len(opening)]


def price_of_a_token(target: Target, part: Part, length: int) -> float:
    """The FLOPs of its pass through a part, in a query of this length."""
    return target.flops(part, Batch([Query((0,) * length)])) / length


def vocabulary(target: Target) -> int:
    """A model may have more rows than its tokenizer has tokens, or fewer."""
    return min(len(target.codec.tokenizer), target.anatomy.config.vocab_size)


def commonest_first(target: Target, text: Cycle) -> Tensor:
    """Every token. Those that the text lacks keep the tokenizer's order, which is roughly by frequency too."""
    counts = text.values.bincount(minlength=vocabulary(target))
    return counts[: vocabulary(target)].argsort(descending=True, stable=True)
