"""The one interface through which the runner plays every kind of cell."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from bench.records.schema import Record
from bench.runner.cells import Cell
from bench.runner.loaded_victim import LoadedVictim
from bench.serving.served import ServedModel


@dataclass(frozen=True)
class Deployed:
    """A victim, as a defense serves it."""

    loaded: LoadedVictim
    served: ServedModel
    key: str
    """A hash of the function that is served."""
    applies: Callable[[], None] = lambda: None
    """To be called once the attack is known to apply. It may still refuse the cell."""


class Rules(ABC):
    """How one cell is played, and how its record describes that."""

    scores_tasks: ClassVar[bool] = True
    """If not, the tasks don't count for which results share a table."""
    makes_copy: ClassVar[bool] = False
    """Whether a copy of the model is made and scored."""
    flags: ClassVar[tuple[str, ...]] = (
        "model",
        "base",
        "tasks",
        "limit",
        "queries",
        "eval_data",
        "columns",
        "query_tokens",
        "flops",
        "code_judge",
    )
    """The settings for which its command has a flag that takes a value."""
    command: ClassVar[str] = "run"

    def __init__(self, cell: Cell) -> None:
        self.cell = cell

    @property
    @abstractmethod
    def name(self) -> str:
        """The record's `attack.game`."""

    @property
    def columns(self) -> list[str]:
        """The metrics of a table of its own."""
        return []

    @property
    def arguments(self) -> list[str]:
        """What names the attack in its command."""
        return ["--attack", self.cell.labels[1]]

    def check(self, shards: int) -> None:  # noqa: B027
        """Raise `InputError` before any work, if it can't be played so."""

    def prepare(self, loaded: LoadedVictim, record: Record) -> LoadedVictim:
        """The victim that the defense gets."""
        return loaded

    @abstractmethod
    def play(self, deployed: Deployed, record: Record, replica_folder: Path | None) -> None:
        """Fill in the record's results."""
