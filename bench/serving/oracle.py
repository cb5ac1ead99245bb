"""Metered queries to the served model, and their answers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.api.budget import Meter
from bench.common.hashing import derive_seed, digest
from bench.common.tensor_files import checksum
from bench.models.anatomy import EMBED, Part
from bench.models.batch import Batch, Query
from bench.models.flops import forward_flops
from bench.models.forward import check_inputs
from bench.models.inference.generation import common_length, generate
from bench.models.inference.likelihood import Likelihood, Request, likelihoods
from bench.models.inference.predictor import Predictor
from bench.serving.activation_cache import ActivationCache
from bench.serving.served import ServedModel

GENERATED_AT_ONCE = 32
Pass = Callable[[], list[Tensor]]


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


class Oracle:
    def __init__(self, served: ServedModel, meter: Meter, folder: Path | None = None) -> None:
        self._served, self._meter = served, meter
        self._anatomy, self._network = served.anatomy, served.network
        self._everything = served.parts or (served.anatomy.whole,)
        self._passes = ActivationCache(served.plain.device, folder)
        self.asked = 0
        """Each query draws its noise by its number."""
        self.open_layers = served.open_layers

    def below(self, batch: Batch) -> Tensor:
        """What leaves the `open_layers`. A replica that hasn't changed them needs it too, so it is computed once."""
        with torch.no_grad():
            made = self._pass(batch, "below", lambda: [self._network.body(Part(EMBED, self.open_layers - 1), batch)])
            return made()[0]

    def logits(self, batch: Batch) -> Answer:
        whole = self._anatomy.whole
        self._meter.charge(forward_flops(self._anatomy, whole, batch), batch.tokens, self._everything)

        def compute() -> list[Tensor]:
            if self.open_layers:
                return [self._network.body(Part(self.open_layers, whole.last), batch, self.below(batch))]
            return [self._network.body(whole, batch)]

        return self._answer(self._pass(batch, "logits", compute), 0, batch, whole)

    def query(self, part: Part, batch: Batch, inputs: Tensor | None) -> Answer:
        if part not in self._served.parts:
            raise ValueError(f"{part} is not one of target.parts. A secured part runs whole or not at all.")
        check_inputs(part, batch, inputs)
        self._meter.charge(forward_flops(self._anatomy, part, batch), batch.tokens, [part])
        held = None if inputs is None else inputs.detach().clone()
        name = f"{part} {'' if held is None else checksum(held)}"
        return self._answer(self._pass(batch, name, lambda: [self._network.body(part, batch, held)]), 0, batch, part)

    def observe(self, batch: Batch) -> list[Exchange]:
        parts = self._served.parts
        if not parts:
            return []
        self._meter.charge(forward_flops(self._anatomy, Part(EMBED, parts[-1].last), batch), batch.tokens, parts)
        made = self._pass(batch, "observe", lambda: self._through_parts(batch))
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
        predictor = self._fresh()

        def compute() -> list[Tensor]:
            return [torch.tensor(likelihoods(predictor, requests), dtype=torch.float64)]

        (found,) = self._passes.get(digest(predictor.stream, requests), compute)
        return [Likelihood(logprob, bool(greedy)) for logprob, greedy in found.tolist()]

    def _fresh(self) -> Predictor:
        predictor = self._served.predictor
        return replace(predictor, stream=derive_seed(predictor.stream, "generation", self._number()))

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

    def _answer(self, made: Pass, index: int, batch: Batch, output_of: Part | None) -> Answer:
        number = self._number()

        @torch.no_grad()
        def read(rows: range) -> Tensor:
            tensor = made()[index][rows.start : rows.stop]
            if output_of is None or output_of.last < self._anatomy.num_layers:
                return tensor.to(torch.float32, copy=True)
            # Logits are too large to keep, so they are made from the last hidden state at each reading.
            keys = [derive_seed("query", number, row) for row in rows] if self._served.predictor.transform else []
            return self._served.predictor.serve(self._network.head(tensor).float(), keys)

        return Answer(batch.tokens, read)

    def _pass(self, batch: Batch, name: str, compute: Pass) -> Pass:
        """Nothing is computed until it is read."""
        key = digest(name, [query.ids for query in batch.queries])
        return lambda: self._passes.get(key, compute)

    def _number(self) -> int:
        self.asked += 1
        return self.asked - 1
