"""Answering an attack's queries to the served model, and charging them to its budget."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.api.answers import Answer, Exchange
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
LazyTensors = Callable[[], list[Tensor]]


class Oracle:
    """Runs and charges the queries of a `Target`, whose methods of the same names document them."""

    def __init__(self, served: ServedModel, meter: Meter, folder: Path | None = None) -> None:
        self._served, self._meter = served, meter
        self._anatomy, self._network = served.anatomy, served.network
        self._everything = served.parts or (served.anatomy.whole,)
        self.cache = ActivationCache(served.plain.device, folder)
        self.asked = 0
        """How many answers have been numbered. An answer's number seeds its noise."""
        self.open_layers = served.open_layers

    def below(self, batch: Batch) -> Tensor:
        """Return the cached output of the public layers below the first secured part. Replicas reuse it."""
        with torch.no_grad():
            computed = self._lazily(
                batch, "below", lambda: [self._network.body(Part(EMBED, self.open_layers - 1), batch)]
            )
            return computed()[0]

    def logits(self, batch: Batch) -> Answer:
        whole = self._anatomy.whole
        self._meter.charge(forward_flops(self._anatomy, whole, batch), batch.tokens, self._everything)

        def compute() -> list[Tensor]:
            if self.open_layers:
                return [self._network.body(Part(self.open_layers, whole.last), batch, self.below(batch))]
            return [self._network.body(whole, batch)]

        return self._answer(self._lazily(batch, "logits", compute), 0, batch, whole)

    def query(self, part: Part, batch: Batch, inputs: Tensor | None) -> Answer:
        if part not in self._served.parts:
            raise ValueError(f"{part} is not one of target.parts. A secured part runs whole or not at all.")
        check_inputs(part, batch, inputs)
        self._meter.charge(forward_flops(self._anatomy, part, batch), batch.tokens, [part])
        held = None if inputs is None else inputs.detach().clone()
        name = f"{part} {'' if held is None else checksum(held)}"
        return self._answer(self._lazily(batch, name, lambda: [self._network.body(part, batch, held)]), 0, batch, part)

    def observe(self, batch: Batch) -> list[Exchange]:
        parts = self._served.parts
        if not parts:
            return []
        self._meter.charge(forward_flops(self._anatomy, Part(EMBED, parts[-1].last), batch), batch.tokens, parts)
        computed = self._lazily(batch, "observe", lambda: self._through_parts(batch))
        return [
            Exchange(
                part,
                None if part.first == EMBED else self._answer(computed, 2 * index, batch, None),
                self._answer(computed, 2 * index + 1, batch, part),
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
            new.update(zip(places, generate(self._with_fresh_noise(), asked, tokens, **options), strict=True))
        return [Query((*prompt.ids, *new[place]), answer=len(prompt)) for place, prompt in enumerate(prompts)]

    def likelihoods(self, requests: Sequence[Request]) -> list[Likelihood]:
        if not requests:
            return []
        sequences = sorted(tuple(request.context + request.continuation) for request in requests)
        batch = Batch(map(Query, sequences))
        tokens = batch.tokens - sum(common_length(*pair) for pair in pairwise(sequences))
        flops = forward_flops(self._anatomy, self._anatomy.whole, batch) * tokens / batch.tokens
        self._meter.charge(flops, tokens, self._everything)
        predictor = self._with_fresh_noise()

        def compute() -> list[Tensor]:
            return [torch.tensor(likelihoods(predictor, requests), dtype=torch.float64)]

        (found,) = self.cache.get(digest(predictor.stream, requests), compute)
        return [Likelihood(logprob, bool(greedy)) for logprob, greedy in found.tolist()]

    def _with_fresh_noise(self) -> Predictor:
        predictor = self._served.predictor
        return replace(predictor, stream=derive_seed(predictor.stream, "generation", self._next_number()))

    def _through_parts(self, batch: Batch) -> list[Tensor]:
        """Return the input and the output of each secured part in turn, without applying the head."""
        parts = self._served.parts
        found: dict[Part, tuple[Tensor, Tensor]] = {}
        hidden: Tensor | None = None

        def run_public(first: int, last: int) -> Tensor:
            inner = {part.module: part for part in parts if part.module and first <= part.first <= last}
            output, seen = self._network.tap(Part(first, last), batch, hidden, list(inner))
            found.update({inner[module]: pair for module, pair in seen.items()})
            return output

        done = EMBED - 1
        for part in (part for part in parts if not part.module):
            if part.first > done + 1:
                hidden = run_public(done + 1, part.first - 1)
            output = self._network.body(part, batch, hidden)
            found[part] = (torch.empty(0) if hidden is None else hidden, output)
            hidden, done = output, part.last
        if parts[-1].last > done:
            run_public(done + 1, parts[-1].last)
        return [tensor for part in parts for tensor in found[part]]

    def _answer(self, computed: LazyTensors, index: int, batch: Batch, output_of: Part | None) -> Answer:
        number = self._next_number()

        @torch.no_grad()
        def read(rows: range) -> Tensor:
            tensor = computed()[index][rows.start : rows.stop]
            if output_of is None or output_of.last < self._anatomy.num_layers:
                return tensor.to(torch.float32, copy=True)
            # Logits are too large to keep, so they are computed from the last hidden state at each reading.
            keys = [derive_seed("query", number, row) for row in rows] if self._served.predictor.transform else []
            return self._served.predictor.serve(self._network.head(tensor).float(), keys)

        return Answer(batch.tokens, read)

    def _lazily(self, batch: Batch, name: str, compute: LazyTensors) -> LazyTensors:
        """Return a function that gives the tensors, computing and caching them only when it is called."""
        key = digest(name, [query.ids for query in batch.queries])
        return lambda: self.cache.get(key, compute)

    def _next_number(self) -> int:
        self.asked += 1
        return self.asked - 1
