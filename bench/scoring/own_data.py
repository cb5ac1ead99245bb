"""`--eval-data`: whether a model can tell which of the user's answers belongs to which prompt.

An item is set against rivals: other rows, with another prompt and another answer. It wins against one if the two
prompts with their own answers are likelier than with the answers swapped. Each answer and each prompt stands once on
either side, so an answer's length or frequency cancels out, and a model that ignores the prompt scores one half.
"""

from __future__ import annotations

import re
from dataclasses import astuple
from functools import cached_property
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from bench.data.samples import Sample
from bench.errors import InputError
from bench.hashing import digest
from bench.scoring.offline import TIE
from bench.scoring.options import TaskOptions
from bench.scoring.sampling import sample_indices, shuffled
from bench.scoring.task import Advance, Item, Outcome

if TYPE_CHECKING:
    from bench.models.predictor import Predictor

VERSION = 1
RIVALS = 2
# Later words of an answer follow from its earlier ones more than from the prompt, and cost as much to score.
ANSWER_CHARACTERS = 160
CONTEXT_CHARACTERS = 400
"""Of a row of plain text, at most this much is the prompt."""


class OwnDataTask:
    name = "eval-data"

    def __init__(self, path: Path, options: TaskOptions) -> None:
        self.path, self.options = path, options

    @cached_property
    def _samples(self) -> list[Sample]:
        from bench.data.own_files import read_samples

        return read_samples(self.path)

    @cached_property
    def _contests(self) -> dict[int, list[int]]:
        """The rivals of each scored row: the next that differ from it, in one fixed shuffled ring of all rows."""
        pairs = [_pair(sample) for sample in self._samples]
        ring = [row for row in shuffled(len(pairs), "rivals") if all(pairs[row])]
        places = {row: place for place, row in enumerate(ring)}
        usable = sorted(ring)
        self._total = len(usable)
        contests = {}
        for row in (usable[i] for i in sample_indices(len(usable), self.options.limit)):
            others = (ring[(places[row] + step) % len(ring)] for step in range(1, len(ring)))
            rivals = (other for other in others if all(map(str.__ne__, pairs[other], pairs[row])))
            if found := list(islice(rivals, RIVALS)):
                contests[row] = found
        if not contests:
            raise InputError(
                f"{self.path.name} can't be scored: each row is compared with one that has another prompt and another "
                "answer, and there is none. Give --eval-data at least two rows that differ in both."
            )
        return contests

    def identity(self) -> str:
        rows = [astuple(sample) for sample in self._samples]
        return digest(VERSION, self.name, rows, list(self._contests.items()), self.options.chat)

    def texts(self) -> list[str]:
        samples = (self._samples[row] for row in self._contests)
        return [sample.question or sample.prompt or sample.answer for sample in samples]

    def score(self, predictor: Predictor, advance: Advance) -> dict[str, Outcome]:
        from bench.models.likelihood import encode_pair, likelihoods

        render = predictor.codec.render if self.options.chat else None

        def texts(asking: int, answering: int) -> tuple[str, str]:
            source, (prompt, _), (_, answer) = self._samples[asking], pairs[asking], pairs[answering]
            joined = Sample(prompt, answer, messages=source.messages)
            template = render if source.prompt else None
            return joined.context(template), joined.completion(template)

        contests = self._contests
        duels = [(row, rival) for row, rivals in contests.items() for rival in rivals]
        pairs = {row: _pair(self._samples[row]) for duel in duels for row in duel}
        asked = {(a, b): texts(a, b) for duel in duels for a in duel for b in duel}
        requests = [encode_pair(predictor.codec, *pair) for pair in asked.values()]
        scored = likelihoods(predictor, requests, advance, self.options.batch_size)
        logprob = {key: likelihood.logprob for key, likelihood in zip(asked, scored, strict=True)}

        def win(row: int, rival: int) -> float:
            margin = logprob[row, row] + logprob[rival, rival] - logprob[row, rival] - logprob[rival, row]
            return 0.5 if abs(margin) <= TIE else float(margin > 0)

        items = [Item(index=row, score=fmean(win(row, r) for r in rivals)) for row, rivals in contests.items()]
        outcome = Outcome(
            score=fmean(item.score for item in items),
            n=len(items),
            total=self._total,
            chance=0.5,
            metric="pair_acc",
            prompts=digest(list(asked.items())),
            items=items,
        )
        return {self.name: outcome}


def _pair(sample: Sample) -> tuple[str, str]:
    """The prompt and the scored part of the answer. Plain text is cut in two."""
    prompt, answer = sample.prompt, sample.answer
    if not prompt:
        prompt = _opening(answer.strip(), min(len(answer.strip()) // 2, CONTEXT_CHARACTERS))
        answer = answer.strip()[len(prompt) :]
    return prompt, _opening(answer.strip(), ANSWER_CHARACTERS)


def _opening(text: str, length: int) -> str:
    """At most `length` characters, ending with a whole word if the text has spaces."""
    if len(text) <= length:
        return text
    words = re.match(r"(?s).*\S(?=\s)", text[: length + 1])
    return words.group() if words else text[:length]
