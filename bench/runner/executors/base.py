"""The interface between the scheduler and the executors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from bench.common import distributed
from bench.common.errors import InputError
from bench.common.redaction import without_paths
from bench.records.schema import WRONG_INPUT, Record
from bench.records.store import Store
from bench.runner.callbacks import Callbacks
from bench.runner.cells import Cell
from bench.runner.model_setup import ModelSetup
from bench.runner.provenance import blank_record

if TYPE_CHECKING:
    from bench.runner.corpus import Corpus
    from bench.runner.fit.memory import Machine
    from bench.runner.loaded_victim import LoadedVictim


class Executor(ABC):
    """Runs the cells that the scheduler submits, and returns their records."""

    capacity = 1
    """How many cells may be submitted and unfinished at one time."""
    reports = True
    """Whether this process tells the observers and returns the records. Under torchrun, only rank 0 does."""

    def __init__(self, store: Store, plugins: Sequence[Path], shards: int, stack: ExitStack) -> None:
        """`plugins` are the files of `--plugin`. What is put on `stack` lasts until the run is over."""
        self.store, self.plugins, self.shards, self.stack = store, plugins, shards, stack

    @abstractmethod
    def device(self, asked: str | None) -> str:
        """Return the device on which cells will run, given the value of `--device`."""

    @abstractmethod
    def machines(self) -> list[Machine]:
        """List the machines on which a cell can run."""

    def agree(self, cells: Sequence[Cell], stored: dict[str, Record]) -> dict[str, Record]:
        """Return the stored records that these cells are to reuse. Under torchrun, every rank takes rank 0's."""
        return stored

    def adopt(self, loaded: LoadedVictim) -> bool:
        """Run cells on this victim and return True, or return False if they run in processes that load their own."""
        return False

    def prepare(self, cells: Sequence[Cell], corpora: dict[ModelSetup, Corpus], replicas: dict[Cell, Path]) -> None:
        """Get ready to run `cells`, or raise `InputError` before any work is done. It is called for each rung.

        `replicas` says where each cell saves its replica.
        """
        self.corpora, self.replicas = corpora, replicas

    def stored_result(self, cell: Cell) -> Record | None:
        """Return the cell's record, if another run has stored one since this run began and it can be used."""
        must_run = self.store.refresh or cell in self.replicas
        return distributed.broadcast(None if must_run else self.store.result(cell.id, cell.code))

    @abstractmethod
    def submit(self, cell: Cell) -> None:
        """Accept a cell, without waiting for it to finish."""

    @abstractmethod
    def next_result(self, callbacks: Callbacks) -> tuple[Cell, Record] | None:
        """Wait for a submitted cell, and return it with its record. Return None if none has finished for a while."""

    def cancel(self) -> None:  # noqa: B027
        """Stop the cells that are still running in other processes."""


def failed_record(cell: Cell, error: BaseException) -> Record:
    """Return the record of a cell that failed outside `run_cell`, for example because its process was killed."""
    record = blank_record(cell)
    kind = WRONG_INPUT if isinstance(error, InputError) else f"{type(error).__name__}: "
    return record.model_copy(update={"status": "failed", "reason": without_paths(f"{kind}{error}")})
