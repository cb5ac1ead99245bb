"""The interface between a benchmark task and the runner. Importing this module imports neither torch nor lm-eval."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, Protocol, runtime_checkable

from pydantic import BaseModel

if TYPE_CHECKING:
    from bench.models.inference.predictor import Predictor

Advance = Callable[[int, int], None]
"""A progress callback, called with the amount done and the total."""


class Item(BaseModel):
    """One item's score."""

    index: int
    """The item's row number in the task's split."""
    score: float
    weight: float = 1.0
    """The item's weight in the mean, such as its number of words for a perplexity."""


class Outcome(BaseModel):
    """One model's result on one metric of a task, which is one row of a results table."""

    score: float
    n: int
    total: int
    """The number of items in the whole benchmark. It exceeds `n` if only a sample was scored."""
    chance: float
    metric: str
    kind: Literal["accuracy", "other"] = "accuracy"
    """Only an accuracy (a mean of item scores from 0 to 1, higher is better) counts towards ratios."""
    domain: str | None = None
    shots: int = 0
    partial_source: bool = False
    """Whether the data folder holds fewer items than the published benchmark."""
    prompts: str
    """A hash of the prompts and answers that were scored."""
    items: list[Item]


class Task(Protocol):
    """A benchmark that a model can be scored on."""

    name: str

    def identity(self) -> str:
        """Return a hash of everything but the model that decides the score: definition, data, sample and format.

        It finds the data, and raises `InputError` if the task can't run here. It runs on every store look-up, so
        for the built-in tasks it imports nothing heavy.
        """
        ...

    def texts(self) -> list[str]:
        """Return each scored item's question, without examples or template, to keep it out of an attack's queries."""
        ...

    def score(self, predictor: Predictor, advance: Advance) -> dict[str, Outcome]:
        """Score a model. The outcomes are keyed by the task's name, or by one name per metric if it has several."""
        ...


@runtime_checkable
class Prompted(Protocol):
    """A task that can hash just its prompts and answers, unlike `identity`, which also covers library versions."""

    def asked(self) -> list[str]:
        """Return a hash for each results row, of the prompts (before any chat template) and the correct answers."""
        ...
