"""Turns the answered requests of lm-eval tasks into an `Outcome`, by the tasks' own filters and metrics."""

import math
from collections import Counter
from collections.abc import Sequence
from numbers import Real
from statistics import fmean
from typing import Any

import numpy as np
from lm_eval.api.metrics import mean

from bench.common.hashing import digest
from bench.tasks.labels import guessing_score
from bench.tasks.lm_eval.definitions import quiet_and_seeded
from bench.tasks.lm_eval.questions import Question, Subtask
from bench.tasks.task import Item, Outcome

# For these metrics, an item's value is a pair of a log-likelihood and a length.
_PER_LENGTH = ("word_perplexity", "byte_perplexity", "bits_per_byte")


def grade(
    questions: Sequence[Question], metric: str, total: int, filter_name: str | None = None, by_size: bool = True
) -> Outcome:
    """Compute `metric` over answered questions, using the filter `filter_name` or else each task's first filter.

    With `by_size` every item has the same weight, and otherwise every subtask has.
    """
    by_subtask: dict[Subtask, list[Question]] = {}
    for question in questions:
        by_subtask.setdefault(question.subtask, []).append(question)
    values: dict[int, Any] = {}
    with quiet_and_seeded(), np.errstate(all="ignore"):
        for subtask, own in by_subtask.items():
            ensemble = next(f for f in subtask.task._filters if filter_name in (None, f.name))
            ensemble.apply([request for question in own for request in question.requests])
            for question in own:
                responses = [request.filtered_resps[ensemble.name] for request in question.requests]
                values[question.index] = subtask.task.process_results(question.doc, responses)[metric]

        task = questions[0].subtask.task
        aggregate = task.aggregation()[metric]
        sizes = Counter(question.subtask for question in questions)
        weights = [1.0 if by_size else len(questions) / len(sizes) / sizes[q.subtask] for q in questions]
        items = _items(questions, values, metric, weights)
        if aggregate is mean and items:
            score = fmean([item.score for item in items], weights)
        else:
            scores = [aggregate([values[question.index] for question in own]) for own in by_subtask.values()]
            score = fmean(scores, [len(own) if by_size else 1 for own in by_subtask.values()])
        if not math.isfinite(score):
            raise FloatingPointError(f"{task.config.task} gave {score} as its {metric}, so the model can't be scored.")

        is_mean = aggregate is mean and bool(items) and task.higher_is_better().get(metric)
        is_accuracy = is_mean and all(-1e-9 <= item.score <= 1 + 1e-9 for item in items)
        chance = _guessing_score(questions, metric, weights) if is_accuracy else 0.0
    return Outcome(
        score=score,
        n=len(questions),
        total=total,
        chance=chance,
        metric=metric,
        kind="accuracy" if is_accuracy else "other",
        shots=max(subtask.shots for subtask in by_subtask),
        prompts=prompts_digest(questions),
        items=items,
    )


def prompts_digest(questions: Sequence[Question]) -> str:
    """Return a hash of the questions' indices, prompts and correct answers."""

    def gold(question: Question) -> str:
        task = question.subtask.task
        # Where the choices are contexts, the "text" is the index of the right one.
        return str((task.doc_to_text if getattr(task, "multiple_input", 0) else task.doc_to_target)(question.doc))

    return digest([(q.index, [request.args for request in q.requests], gold(q)) for q in questions])


def _items(questions: Sequence[Question], values: dict[int, Any], metric: str, weights: list[float]) -> list[Item]:
    """Return the per-item scores, or `[]` for a metric such as BLEU that is defined only over a whole corpus."""
    if metric in _PER_LENGTH:
        pairs = [(question.index, *values[question.index]) for question in questions]
        return [Item(index=i, score=-logprob / max(length, 1), weight=length) for i, logprob, length in pairs]
    if not all(isinstance(value, Real | np.bool_) for value in values.values()):
        return []
    return [
        Item(index=q.index, score=float(values[q.index]), weight=w) for q, w in zip(questions, weights, strict=True)
    ]


def _guessing_score(questions: Sequence[Question], metric: str, weights: Sequence[float]) -> float:
    """Return the chance score. If all items have the same choices, always giving the commonest counts as guessing."""
    at_random = fmean([_chance(question, metric) for question in questions], weights)
    choices = {tuple(q.subtask.task.doc_to_choice(q.doc)) for q in questions} if at_random else set()
    if len(choices) != 1:
        return at_random
    by_choice = zip(*(_score_of_each_choice(question, metric) for question in questions), strict=True)
    return guessing_score(at_random, (fmean(scores, weights) for scores in by_choice), len(questions))


def _chance(question: Question, metric: str) -> float:
    """Return the item's expected score for a uniformly random choice, or 0 if it is not multiple choice."""
    task, count = question.subtask.task, len(question.requests)
    if task.OUTPUT_TYPE != "multiple_choice" or metric == "exact_match":
        return 0.0
    if task.config.process_results is None and not task.multiple_target and metric != "acc_mutual_info":
        return 1 / (count // 2 if "acc_mutual_info" in task.aggregation() else count)
    return fmean(_score_of_each_choice(question, metric))


def _score_of_each_choice(question: Question, metric: str) -> list[float]:
    task, count = question.subtask.task, len(question.requests)
    choices = len(task.doc_to_choice(question.doc))
    guesses = ([(-1.0 if i == guess else -1e6, False) for i in range(count)] for guess in range(choices))
    return [task.process_results(question.doc, guess)[metric] for guess in guesses]
