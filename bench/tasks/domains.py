"""Multiple-choice tasks for the finance, law and alignment domains, in which the likeliest answer is chosen."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from bench.common.hashing import digest
from bench.data import prompts
from bench.data.domains import LEGAL_QUESTIONS, PREFERENCES, is_scored_judgement, preference
from bench.data.folder import DataRow
from bench.data.samples import Sample, conversation
from bench.tasks.options import TaskOptions
from bench.tasks.sampling import sample_indices, shuffled
from bench.tasks.task import Advance, Item, Outcome

if TYPE_CHECKING:
    from bench.models.inference.predictor import Predictor

VERSION = 1
SENTIMENTS = ("negative", "neutral", "positive")
PREFERENCE_CHARACTERS = 1000


class MultipleChoice(NamedTuple):
    sample: Sample
    """The prompt, with the correct answer."""
    answers: tuple[str, ...]


def _fpb(rows: list[DataRow]) -> dict[int, MultipleChoice]:
    """Build the sentiment questions from a fixed quarter of the Financial PhraseBank, as FinGPT holds out a quarter."""
    ask = "What is the sentiment of this news? Please choose an answer from {negative/neutral/positive}."
    held_out = sorted(shuffled(len(rows), "fpb")[: max(len(rows) // 4, 1)])
    asked = {
        i: {"instruction": ask, "input": rows[i]["sentence"], "output": SENTIMENTS[rows[i]["label"]]} for i in held_out
    }
    return {index: MultipleChoice(prompts.fingpt(row), SENTIMENTS) for index, row in asked.items()}


def _legal(rows: list[DataRow]) -> dict[int, MultipleChoice]:
    return {
        i: MultipleChoice(prompts.legalbench(r), ("No", "Yes")) for i, r in enumerate(rows) if is_scored_judgement(r)
    }


def _preferences(rows: list[DataRow]) -> dict[int, MultipleChoice]:
    found = {}
    for index, row in enumerate(rows):
        prompt, *answers = (text.strip()[:PREFERENCE_CHARACTERS] for text in preference(row))
        tied = "score_chosen" in row and row["score_chosen"] == row["score_rejected"]
        if all(answers) and len(set(answers)) == 2 and not tied:
            found[index] = MultipleChoice(
                conversation([{"role": "user", "content": prompt}], answers[0]), tuple(sorted(answers))
            )
    return found


@dataclass(frozen=True)
class Definition:
    """A domain task's (dataset, split), the function that builds its questions, and how they are scored."""

    dataset: tuple[str, str]
    choices: Callable[[list[DataRow]], dict[int, MultipleChoice]]
    metric: str = "acc"
    by_token: bool = False
    """Whether answers are compared by their mean log-probability per token, as in SimPO's reward."""
    with_f1: bool = False
    subtasks: tuple[str, ...] = ()
    """The subtasks that a complete copy of the dataset holds."""


DOMAIN_TASKS = {
    "fpb": Definition(("train/financial_phrasebank", "train"), _fpb, with_f1=True),
    "legal_judgements": Definition(("train/legalbench", "test"), _legal, subtasks=tuple(LEGAL_QUESTIONS)),
    "preference_accuracy": Definition((PREFERENCES, "heldout"), _preferences, "preference_acc", by_token=True),
}


class DomainTask:
    """Scores one of `DOMAIN_TASKS`: an item is right if the model finds its correct answer the likeliest."""

    def __init__(self, name: str, options: TaskOptions) -> None:
        self.name, self.options, self._definition = name, options, DOMAIN_TASKS[name]

    @cached_property
    def _all(self) -> dict[int, MultipleChoice]:
        return self._definition.choices(self.options.data.rows(*self._definition.dataset))

    @cached_property
    def _sample(self) -> dict[int, MultipleChoice]:
        rows = list(self._all)
        return {rows[i]: self._all[rows[i]] for i in sample_indices(len(rows), self.options.limit)}

    @cached_property
    def _partial(self) -> bool:
        data, definition = self.options.data, self._definition
        lacking = set(definition.subtasks) - {row.get("task") for row in data.rows(*definition.dataset)}
        return data.partial(*definition.dataset) or bool(lacking)

    def identity(self) -> str:
        items = [(index, astuple(choice.sample), choice.answers) for index, choice in self._sample.items()]
        return digest(VERSION, self.name, len(self._all), items, self.options.chat)

    def texts(self) -> list[str]:
        return [choice.sample.question for choice in self._sample.values()]

    def score(self, predictor: Predictor, advance: Advance) -> dict[str, Outcome]:
        from bench.models.inference.likelihood import encode_pairs, likelihoods

        definition, chat = self._definition, predictor.codec if self.options.chat else None
        asked = [
            Sample(c.sample.prompt, a, messages=c.sample.messages) for c in self._sample.values() for a in c.answers
        ]
        requests = encode_pairs(predictor.codec, [sample.texts(chat) for sample in asked])
        found = zip(requests, likelihoods(predictor, requests, advance), strict=True)
        values = (each.logprob / (len(request.continuation) if definition.by_token else 1) for request, each in found)
        picked = [max((next(values), answer) for answer in choice.answers)[1] for choice in self._sample.values()]
        right = [choice.sample.answer for choice in self._sample.values()]
        items = [Item(index=i, score=float(a == b)) for i, a, b in zip(self._sample, picked, right, strict=True)]
        outcome = Outcome(
            score=fmean(item.score for item in items),
            n=len(items),
            total=len(self._all),
            chance=0.5 if definition.by_token else max(Counter(right).values()) / len(right),
            metric=definition.metric,
            partial_source=self._partial,
            prompts=self.identity(),
            items=items,
        )
        if not definition.with_f1:
            return {self.name: outcome}
        from sklearn.metrics import f1_score

        f1 = {"score": float(f1_score(right, picked, average="weighted")), "metric": "weighted_f1", "kind": "other"}
        return {self.name: outcome, f"{self.name}_f1": outcome.model_copy(update={**f1, "items": []})}
