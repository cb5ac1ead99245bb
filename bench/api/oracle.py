"""Metered queries to the served model, and their answers."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, pairwise
from typing import Any

import torch
from torch import Tensor

from bench.api.budget import Meter
from bench.api.served import Served
from bench.hashing import derive_seed
from bench.models.anatomy import EMBED, Part
from bench.models.batch import Batch, Query
from bench.models.flops import forward_flops
from bench.models.forward import check_inputs
from bench.models.generation import common_length, generate
from bench.models.likelihood import Likelihood, Request, likelihoods
from bench.models.predictor import Predictor

GENERATED_AT_ONCE = 32
KEPT_BYTES = 768 * 2**20
"""Answers are kept up to this size. Others are computed again when they are read, at no cost to the attack."""


class Answer:
    """The reply to a query, one row a token. Reading it again is free, and gives the same noise."""

    def __init__(self, tokens: int, read: Callable[[range], Tensor]) -> None:
        self.tokens, self._read = tokens, read

    @classmethod
    def of(cls, rows: Tensor) -> Answer:
        """Rows that the attack has made itself, in the same form."""
        return cls(len(rows), lambda wanted: rows[wanted.start : wanted.stop])

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        return self._read(range(self.tokens)[start:stop])

    def chunks(self, rows: int = 256) -> Iterator[Tensor]:
        return (self.read(start, start + rows) for start in range(0, self.tokens, rows))


@dataclass(frozen=True)
class Exchange:
    """What entered a secured part, and what left it."""

    part: Part
    entered: Answer | None
    """None where the part starts at the embeddings, and so takes the tokens themselves."""
    left: Answer


class _Pass:
    """The tensors of one pass through the served model, made when they are first read."""

    def __init__(self, compute: Callable[[], list[Tensor]]) -> None:
        self.compute = compute
        self.tensors: list[Tensor] | None = None


class Oracle:
    def __init__(self, served: Served, meter: Meter) -> None:
        self._served, self._meter = served, meter
        self._anatomy, self._network = served.anatomy, served.network
        self._everything = served.parts or (served.anatomy.whole,)
        self._numbers = count()
        self._kept = 0
        self._latest: _Pass | None = None

    def logits(self, batch: Batch) -> Answer:
        whole = self._anatomy.whole
        self._meter.charge(forward_flops(self._anatomy, whole, batch), batch.tokens, self._everything)
        return self._answer(_Pass(lambda: [self._network.body(whole, batch)]), 0, batch, whole)

    def query(self, part: Part, batch: Batch, inputs: Tensor | None) -> Answer:
        if part not in self._served.parts:
            raise ValueError(f"{part} is not one of target.parts. A secured part runs whole or not at all.")
        check_inputs(part, batch, inputs)
        self._meter.charge(forward_flops(self._anatomy, part, batch), batch.tokens, [part])
        held = None if inputs is None else inputs.detach().clone()
        return self._answer(_Pass(lambda: [self._network.body(part, batch, held)]), 0, batch, part)

    def observe(self, batch: Batch) -> list[Exchange]:
        parts = self._served.parts
        if not parts:
            return []
        self._meter.charge(forward_flops(self._anatomy, Part(EMBED, parts[-1].last), batch), batch.tokens, parts)
        made = _Pass(lambda: self._through_parts(batch))
        return [
            Exchange(
                part,
                None if part.first == EMBED else self._answer(made, 2 * index, batch, None),
                self._answer(made, 2 * index + 1, batch, part),
            )
            for index, part in enumerate(parts)
        ]

    def generate(
        self, prompts: Sequence[Query], tokens: int, temperature: float, generator: torch.Generator
    ) -> list[Query]:
        longest = Batch(Query((*prompt.ids, *[0] * tokens)) for prompt in prompts)
        self._meter.charge(forward_flops(self._anatomy, self._anatomy.whole, longest), longest.tokens, self._everything)
        # Noise is keyed by the tokens so far, so each repeat of a prompt goes into a round with a stream of its own.
        rounds: dict[int, list[int]] = {}
        repeats: Counter[tuple[int, ...]] = Counter()
        for place, prompt in enumerate(prompts):
            repeats[prompt.ids] += 1
            rounds.setdefault(repeats[prompt.ids], []).append(place)
        new: dict[int, list[int]] = {}
        for places in rounds.values():
            asked = [prompts[place].ids for place in places]
            options: dict[str, Any] = {
                "temperature": temperature,
                "generator": generator,
                "batch_size": GENERATED_AT_ONCE,
            }
            new.update(zip(places, generate(self._fresh(), asked, tokens, **options), strict=True))
        return [Query((*prompt.ids, *new[place]), answer=len(prompt)) for place, prompt in enumerate(prompts)]

    def likelihoods(self, requests: Sequence[Request]) -> list[Likelihood]:
        if not requests:
            return []
        sequences = sorted(tuple(request.context + request.continuation) for request in requests)
        batch = Batch(map(Query, sequences))
        tokens = batch.tokens - sum(common_length(*pair) for pair in pairwise(sequences))
        flops = forward_flops(self._anatomy, self._anatomy.whole, batch) * tokens / batch.tokens
        self._meter.charge(flops, tokens, self._everything)
        return likelihoods(self._fresh(), requests)

    def _fresh(self) -> Predictor:
        predictor = self._served.predictor
        return replace(predictor, stream=derive_seed(predictor.stream, "generation", next(self._numbers)))

    def _through_parts(self, batch: Batch) -> list[Tensor]:
        """What entered and left each part in turn, short of the head."""
        parts = self._served.parts
        found: dict[Part, tuple[Tensor, Tensor]] = {}
        hidden: Tensor | None = None

        def run_open(first: int, last: int) -> Tensor:
            inner = {part.module: part for part in parts if part.module and first <= part.first <= last}
            output, seen = self._network.tap(Part(first, last), batch, hidden, list(inner))
            found.update({inner[module]: pair for module, pair in seen.items()})
            return output

        done = EMBED - 1
        for part in (part for part in parts if not part.module):
            if part.first > done + 1:
                hidden = run_open(done + 1, part.first - 1)
            output = self._network.body(part, batch, hidden)
            found[part] = (torch.empty(0) if hidden is None else hidden, output)
            hidden, done = output, part.last
        if parts[-1].last > done:
            run_open(done + 1, parts[-1].last)
        return [tensor for part in parts for tensor in found[part]]

    def _answer(self, made: _Pass, index: int, batch: Batch, output_of: Part | None) -> Answer:
        number = next(self._numbers)

        @torch.no_grad()
        def read(rows: range) -> Tensor:
            tensor = self._tensors(made)[index][rows.start : rows.stop]
            if output_of is None or output_of.last < self._anatomy.num_layers:
                return tensor.to(torch.float32, copy=True)
            # Logits are too large to keep, so they are made from the last hidden state at each reading.
            keys = [derive_seed("query", number, row) for row in rows] if self._served.predictor.transform else []
            return self._served.predictor.serve(self._network.head(tensor).float(), keys)

        return Answer(batch.tokens, read)

    def _tensors(self, made: _Pass) -> list[Tensor]:
        if made.tensors is None:
            if self._latest is not None:
                self._latest.tensors = None
                self._latest = None
            made.tensors = made.compute()
            size = sum(tensor.nbytes for tensor in made.tensors)
            if self._kept + size <= KEPT_BYTES:
                self._kept += size
                weakref.finalize(made, _release, weakref.ref(self), size)
            else:
                self._latest = made
        return made.tensors


def _release(reference: weakref.ref[Oracle], size: int) -> None:
    if oracle := reference():
        oracle._kept -= size
