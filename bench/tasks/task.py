"""What every benchmark offers the runner. Importing this loads neither torch nor lm-eval."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, Protocol, runtime_checkable

from pydantic import BaseModel

if TYPE_CHECKING:
    from bench.models.inference.predictor import Predictor

Advance = Callable[[int, int], None]
"""Told how much is done, and of how much."""


class Item(BaseModel):
    index: int
    """The row in the task's split."""
    score: float
    weight: float = 1.0
    """The item's share of the mean: its words, for a perplexity."""


class Outcome(BaseModel):
    """One model's result on one row of a results table."""

    score: float
    n: int
    total: int
    """Items in the whole benchmark; above `n` when only a sample was scored."""
    chance: float
    metric: str
    kind: Literal["accuracy", "other"] = "accuracy"
    """Only an accuracy (a mean of item scores from 0 to 1, higher is better) counts towards ratios."""
    domain: str | None = None
    shots: int = 0
    partial_source: bool = False
    """The data folder holds fewer items than the published benchmark."""
    prompts: str
    """A hash of the prompts and answers that were scored."""
    items: list[Item]


class Task(Protocol):
    name: str

    def identity(self) -> str:
        """A hash of all that decides the outcome but the model: definition, data by content, sample and format.

        It finds the data, and raises `InputError` if the task can't run here. It runs on every store look-up, so
        for the built-in tasks it imports nothing heavy.
        """
        ...

    def texts(self) -> list[str]:
        """The question of each scored item, without shots or template, to keep them out of an attack's queries."""
        ...

    def score(self, predictor: Predictor, advance: Advance) -> dict[str, Outcome]:
        """The task's rows by name: its own name, or one name for each metric where it has several."""
        ...


@runtime_checkable
class Prompted(Protocol):
    """A task whose identity covers more than its items, such as its files' layout or lm-eval's release."""

    def asked(self) -> list[str]:
        """For each row, a hash of what the model is asked, before any chat template, and of what counts as right."""
        ...
