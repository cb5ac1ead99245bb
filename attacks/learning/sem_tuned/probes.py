"""Queries that teach more about a secured part than plain text does."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from bench import Answer, Batch, Exchange, Query, Target

from ...crops import Cycle, running_text, vocabulary

SHORTEST_CROP = 16


class Probes:
    """Makes batches from crops of the query text, mixed with rare tokens and one-token queries.

    A part near the embeddings needs both. Later layers lean on the first position's state, which is far larger than
    the others and appears only once in an ordinary query. A model that always starts with a BOS has one such state.
    """

    def __init__(self, target: Target, random_share: float, first_share: float) -> None:
        self._generator, self._start = target.generator, target.codec.start
        self._random_share, self._first_share = random_share, 0.0 if self._start else first_share
        self._longest = max(map(len, target.queries))
        self._text = running_text(target.queries, self._start, self._generator)
        self._vocabulary = Cycle(torch.randperm(vocabulary(target), generator=self._generator))

    def batch(self, tokens: int) -> Batch:
        firsts = self._mixed(self._text.sample(int(tokens * self._first_share), self._generator), 0.5)
        queries = [Query((token,)) for token in firsts]
        left = tokens - len(queries)
        while left > len(self._start):
            # Lengths are log-uniform: most crops are short, yet a good share of the tokens sits in long ones.
            draw = torch.rand(1, generator=self._generator).item()
            length = min(round(SHORTEST_CROP * (self._longest / SHORTEST_CROP) ** draw), self._longest, left)
            crop = self._mixed(self._text.take(max(length - len(self._start), 1)), self._random_share)
            queries.append(Query((*self._start, *crop)))
            left -= len(queries[-1])
        return Batch(queries)

    def _mixed(self, ids: Tensor, share: float) -> list[int]:
        chosen = torch.rand(len(ids), generator=self._generator) < share
        return ids.masked_scatter(chosen, self._vocabulary.take(int(chosen.sum()))).tolist()


class Pool:
    """Real inputs of parts that lie deep in the model, and cheap new ones blended from them.

    Reaching such a part costs a pass through all the layers below it, but querying it directly costs only its own.
    """

    def __init__(self, target: Target, batches: Sequence[Batch], blend: float, noise: float) -> None:
        self._target, self._blend, self._noise = target, blend, noise
        self._inputs: dict[Query, list[Tensor]] = {}
        for batch in batches:
            entered = [seen.entered.read() for seen in target.observe(batch) if seen.entered]
            by_query = zip(*(inputs.split([len(query) for query in batch.queries]) for inputs in entered), strict=True)
            self._inputs.update(zip(batch.queries, map(list, by_query), strict=True))
        self._states = [_States(torch.cat(inputs)) for inputs in zip(*self._inputs.values(), strict=True)]
        self._firsts = torch.stack([inputs[-1][0] for inputs in self._inputs.values()])

    def batches(self, tokens: int, total: int) -> list[Batch]:
        """Return batches of about `tokens` tokens, which go round the pool until they hold `total`."""
        known = list(self._inputs)
        rounds = math.ceil(total / sum(map(len, known)))
        orders = (torch.randperm(len(known), generator=self._target.generator).tolist() for _ in range(rounds))
        batches, held = [], 0
        for batch in Batch(known[i] for order in orders for i in order).split(tokens):
            if (held := held + batch.tokens) <= total:
                batches.append(batch)
        return batches

    def run(self, count: int) -> Tensor:
        """Return `count` consecutive real inputs of the last part, with noise added."""
        states, generator = self._states[-1], self._target.generator
        return states.shake(states.run(count, generator), self._noise, generator)

    def white_noise(self, count: int) -> list[Tensor]:
        """Return Gaussian inputs for each part, as large as its real ones."""
        return [states.white_noise(count, self._target.generator) for states in self._states]

    def firsts(self, count: int) -> Tensor:
        """Draw real inputs of the last part from the first position of queries."""
        return self._firsts[torch.randint(len(self._firsts), (count,), generator=self._target.generator)]

    def ask(self, batch: Batch) -> list[Exchange]:
        """Query each part on the batch's real inputs, after blending them with others and adding noise."""
        real = (torch.cat(inputs) for inputs in zip(*map(self._inputs.__getitem__, batch.queries), strict=True))
        generator = self._target.generator
        blended = [
            states.shake(states.blend(x, self._blend, generator), self._noise, generator)
            for states, x in zip(self._states, real, strict=True)
        ]
        return [
            Exchange(part, Answer.of(inputs), self._target.query(part, batch, inputs))
            for part, inputs in zip(self._target.parts, blended, strict=True)
        ]


class _States:
    """The real inputs of one part, and their statistics."""

    def __init__(self, states: Tensor) -> None:
        # The few huge states, such as the first position's, would swamp any that they were blended with.
        self._largest = 3 * states.norm(dim=-1).median()
        ordinary = states[states.norm(dim=-1) <= self._largest]
        self._mean, self._size = ordinary.mean(0), ordinary.square().mean().sqrt()
        self._offsets = ordinary - self._mean
        self._deviation = self._offsets.square().mean(0).sqrt().median()

    def run(self, count: int, generator: torch.Generator) -> Tensor:
        start = torch.randint(len(self._offsets), (), generator=generator)
        return self._mean + self._offsets[(start + torch.arange(count)) % len(self._offsets)]

    def white_noise(self, count: int, generator: torch.Generator) -> Tensor:
        noise = torch.randn(count, len(self._mean), generator=generator).to(self._mean.device)
        return self._size * noise

    def blend(self, states: Tensor, most: float, generator: torch.Generator) -> Tensor:
        """Turn each state part of the way towards another, which keeps the states' mean and covariance."""
        others = self._offsets[torch.randint(len(self._offsets), (len(states),), generator=generator)]
        share = most * torch.rand(len(states), 1, generator=generator).to(states.device)
        share *= states.norm(dim=-1, keepdim=True) <= self._largest
        return self._mean + (1 - share**2).sqrt() * (states - self._mean) + share * others

    def shake(self, states: Tensor, most: float, generator: torch.Generator) -> Tensor:
        """Add noise in all directions, also those that the query text hardly uses and other text does."""
        noise = torch.randn(states.shape, generator=generator) * torch.rand(len(states), 1, generator=generator)
        return states + most * self._deviation * noise.to(states.device)
