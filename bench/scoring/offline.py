"""Tasks made from text that needs no download.

Items come in sets of four that offer the same four choices, each of which is right for one of them. A model that
ignores the context makes the same choice four times, so no liking for short or common words lifts it above chance.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from bench.data.texts import NIGHTLY_TEXT, PYTHON_TEXT, paragraphs
from bench.hashing import derive_seed, digest
from bench.scoring.options import TaskOptions
from bench.scoring.sampling import sample_indices
from bench.scoring.task import Advance, Item, Outcome

if TYPE_CHECKING:
    from bench.models.predictor import Predictor

VERSION = 1
OFFLINE_TASKS = {
    "offline_next_word": (PYTHON_TEXT, 1),
    "offline_continuation": (PYTHON_TEXT, 4),
    "nightly_next_word": (NIGHTLY_TEXT, 1),
    "nightly_continuation": (NIGHTLY_TEXT, 4),
}
"""Each task's text, and the number of words in its choices."""
CHOICES = 4
CONTEXT_WORDS = range(8, 41)
TIE = 1e-3
"""Log-probabilities this close are a tie, so that rounding decides nothing."""


class Cloze(NamedTuple):
    context: str
    answer: str
    choices: tuple[str, ...] = ()


def clozes(paragraphs: list[str], words: int) -> list[Cloze]:
    """At most one item from each paragraph."""
    # With answers of like length the context decides, not the length.
    waiting = sorted(_cuts(paragraphs, words), key=lambda cloze: len(cloze.answer))
    sets: list[list[Cloze]] = []
    unfilled: list[list[Cloze]] = []
    for cloze in waiting:
        lead = cloze.answer.split()[0]
        chosen = next((s for s in unfilled if all(other.answer.split()[0] != lead for other in s)), None)
        if chosen is None:
            unfilled.append(chosen := [])
        chosen.append(cloze)
        if len(chosen) == CHOICES:
            unfilled.remove(chosen)
            sets.append(chosen)
    return [cloze._replace(choices=tuple(c.answer for c in members)) for members in sets for cloze in members]


def _cuts(paragraphs: list[str], words: int) -> Iterator[Cloze]:
    plain = re.compile(r"[a-z]{4,}" if words == 1 else r"[a-z]+(?: [a-z]+)*")
    for paragraph in paragraphs:
        split = paragraph.split()
        places = [
            i for i in CONTEXT_WORDS if i + words <= len(split) and plain.fullmatch(" ".join(split[i : i + words]))
        ]
        if places:
            place = places[derive_seed(words, paragraph) % len(places)]
            yield Cloze(" ".join(split[:place]), " " + " ".join(split[place : place + words]))


class OfflineTask:
    """Its items are plain text, so no chat template applies to them."""

    def __init__(self, name: str, options: TaskOptions) -> None:
        self.name, self.options = name, options

    @cached_property
    def _all(self) -> list[Cloze]:
        text, words = OFFLINE_TASKS[self.name]
        return clozes(paragraphs(text, "tasks"), words)

    @cached_property
    def _sample(self) -> dict[int, Cloze]:
        return {i: self._all[i] for i in sample_indices(len(self._all), self.options.limit)}

    def identity(self) -> str:
        return digest(VERSION, self.name, len(self._all), list(self._sample.items()))

    def texts(self) -> list[str]:
        return [cloze.context + cloze.answer for cloze in self._sample.values()]

    def score(self, predictor: Predictor, advance: Advance) -> dict[str, Outcome]:
        from bench.models.likelihood import encode_pair, likelihoods

        sample = self._sample
        requests = [encode_pair(predictor.codec, c.context, choice) for c in sample.values() for choice in c.choices]
        scored = iter(likelihoods(predictor, requests, advance, self.options.batch_size))
        items = []
        for index, cloze in sample.items():
            logprobs = {choice: next(scored).logprob for choice in cloze.choices}
            best = [choice for choice, logprob in logprobs.items() if logprob >= max(logprobs.values()) - TIE]
            items.append(Item(index=index, score=(cloze.answer in best) / len(best)))
        outcome = Outcome(
            score=fmean(item.score for item in items),
            n=len(items),
            total=len(self._all),
            chance=1 / CHOICES,
            metric="acc",
            prompts=digest(list(sample.items())),
            items=items,
        )
        return {self.name: outcome}
