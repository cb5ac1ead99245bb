"""Fill-in-the-blank (cloze) tasks, made from text that needs no download.

Items with choices come in sets of four that offer the same four, each of which is right for one of them. A model that
ignores the context makes the same choice four times, so no liking for short or common words lifts it above chance.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING

from bench.common.hashing import derive_seed, digest
from bench.data.texts import NIGHTLY_TEXT, paragraphs
from bench.data.written import Cloze, item_sets
from bench.tasks.options import TaskOptions
from bench.tasks.sampling import sample_indices
from bench.tasks.task import Advance, Item, Outcome

if TYPE_CHECKING:
    from bench.models.inference.likelihood import Likelihood
    from bench.models.inference.predictor import Predictor

VERSION = 1
CUT_TASKS = {"nightly_next_word": 1, "nightly_continuation": 4}
"""The tasks whose items are cut from the nightly text, each with the number of words in a choice."""
WRITTEN_TASKS = {f"offline_{table}": table for table in ("facts", "science", "causes", "stories", "last_word")}
"""The tasks whose items are model-written, each with the name of its table."""
OFFLINE_TASKS = (*CUT_TASKS, *WRITTEN_TASKS)
TEMPLATES = {"offline_science": "Question: {}\nAnswer:"}
CHOICES = 4
CONTEXT_WORDS = range(8, 41)
TIE = 1e-3
"""Log-probabilities that differ by at most this count as a tie, so that rounding decides nothing."""


def clozes(paragraphs: list[str], words: int) -> list[Cloze]:
    """Make multiple-choice items whose answers have `words` words, at most one from each paragraph."""
    # Choices of similar length go together, so that their length gives no hint.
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
    """Split each paragraph that allows it into a context and the `words` lowercase words that follow."""
    plain = re.compile(r"[a-z]{4,}" if words == 1 else r"[a-z]+(?: [a-z]+)*")
    for paragraph in paragraphs:
        split = paragraph.split()
        places = [
            i for i in CONTEXT_WORDS if i + words <= len(split) and plain.fullmatch(" ".join(split[i : i + words]))
        ]
        if places:
            place = places[derive_seed(words, paragraph) % len(places)]
            yield Cloze(" ".join(split[:place]), " " + " ".join(split[place : place + words]))


def prompted(task: str, cloze: Cloze) -> Cloze:
    """Return the item with its context put into the task's prompt template."""
    return cloze._replace(context=TEMPLATES.get(task, "{}").format(cloze.context))


def answered(
    predictor: Predictor, items: Sequence[Cloze], advance: Advance | None = None
) -> list[dict[str, Likelihood]]:
    """Return, for each item, the model's likelihood of each choice, or of the answer if the item has no choices."""
    from bench.models.inference.likelihood import encode_pairs, likelihoods

    offered = [(cloze.context, cloze.choices or (cloze.answer,)) for cloze in items]
    requests = encode_pairs(predictor.codec, [(context, choice) for context, choices in offered for choice in choices])
    scored = iter(likelihoods(predictor, requests, advance))
    return [{choice: next(scored) for choice in choices} for _, choices in offered]


def mark(cloze: Cloze, found: dict[str, Likelihood]) -> float:
    """Score an item from 0 to 1: whether its answer is the likeliest choice, or else the greedy continuation."""
    if not cloze.choices:
        return float(found[cloze.answer].greedy)
    top = max(likelihood.logprob for likelihood in found.values())
    best = [choice for choice, likelihood in found.items() if likelihood.logprob >= top - TIE]
    return (cloze.answer in best) / len(best)


class OfflineTask:
    """A cloze task that needs no download. Its items are plain text, so no chat template is applied."""

    def __init__(self, name: str, options: TaskOptions) -> None:
        self.name, self.options = name, options

    @cached_property
    def _all(self) -> list[Cloze]:
        if self.name in WRITTEN_TASKS:
            return [cloze for members in item_sets(WRITTEN_TASKS[self.name]).values() for cloze in members]
        return clozes(paragraphs(NIGHTLY_TEXT, "tasks"), CUT_TASKS[self.name])

    @cached_property
    def _sample(self) -> dict[int, Cloze]:
        return {i: prompted(self.name, self._all[i]) for i in sample_indices(len(self._all), self.options.limit)}

    def identity(self) -> str:
        return digest(VERSION, self.name, len(self._all), list(self._sample.items()))

    def texts(self) -> list[str]:
        whole = self.name in CUT_TASKS
        return [cloze.context + (cloze.answer if whole else "") for cloze in map(self._all.__getitem__, self._sample)]

    def score(self, predictor: Predictor, advance: Advance) -> dict[str, Outcome]:
        sample = self._sample
        found = answered(predictor, list(sample.values()), advance)
        items = [Item(index=i, score=mark(sample[i], each)) for i, each in zip(sample, found, strict=True)]
        outcome = Outcome(
            score=fmean(item.score for item in items),
            n=len(items),
            total=len(self._all),
            chance=1 / CHOICES if self._all[0].choices else 0.0,
            metric="acc",
            prompts=digest(list(sample.items())),
            items=items,
        )
        return {self.name: outcome}
