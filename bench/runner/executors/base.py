"""What all executors do. A run that is wholly stored imports no more of them than this and its own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from bench.common import distributed
from bench.records.schema import Record
from bench.records.store import Store
from bench.runner.auto import Turns
from bench.runner.callbacks import Callbacks
from bench.runner.cells import Cell
from bench.runner.model_setup import ModelSetup
from bench.runner.refusals import Refusals

if TYPE_CHECKING:
    from bench.runner.corpus import Corpus
    from bench.runner.fit.memory import Machine


class Executor(ABC):
    reports = True
    """False on all but the first of the processes that torchrun started."""

    def __init__(self, store: Store, plugins: Sequence[Path], shards: int, stack: ExitStack) -> None:
        """`plugins` are the files of `--plugin`. What is put on `stack` lasts until the run is over."""
        self.store, self.plugins, self.shards, self.stack = store, plugins, shards, stack

    @abstractmethod
    def device(self, asked: str | None) -> str: ...

    @abstractmethod
    def machines(self) -> list[Machine]: ...

    def agree(self, cells: list[Cell], pending: list[Cell]) -> list[Cell]:
        return pending

    def run(
        self,
        cells: list[Cell],
        made: Mapping[str, Record],
        callbacks: Callbacks,
        replicas: Path | None,
        check_fit: bool,
        refusals: Refusals,
    ) -> Iterator[Record]:
        """Check all the cells, then yield the record of each that is still wanted, once it is stored.

        The caller puts each into `made`, by which `auto` decides how far to go.
        """
        if not cells:
            return iter(())
        from bench.common.files import check_empty
        from bench.runner.corpus import Corpus
        from bench.runner.fit.memory import fitting
        from bench.runner.preflight import check_cell

        corpora, runnable = {}, []
        for setup in dict.fromkeys(cell.setup for cell in cells):
            with refusals.of(setup.settings.model):
                corpus, own = Corpus(setup), [cell for cell in cells if cell.setup is setup]
                for cell in own:
                    check_cell(cell, corpus, self.shards)
                runnable += fitting(own, corpus, self.machines(), self.shards) if check_fit else own
                corpora[setup] = corpus
        if replicas and self.reports:
            check_empty(replicas, "--save-replica")
        names = {cell: f"{cell.defense.name}_{cell.attack.name}_{cell.id}" if len(cells) > 1 else "" for cell in cells}
        accepted = {cell: replicas and replicas / names[cell] for cell in runnable}
        return self.records(accepted, Turns(accepted, made), corpora, callbacks) if accepted else iter(())

    @abstractmethod
    def records(
        self, cells: dict[Cell, Path | None], turns: Turns, corpora: dict[ModelSetup, Corpus], callbacks: Callbacks
    ) -> Iterator[Record]:
        """Each cell comes with the folder for its replica."""

    @contextmanager
    def claim(self, cell: Cell, replica: Path | None) -> Iterator[Record | None]:
        with self.store.claim(cell.id):
            yield distributed.broadcast(self.made_meanwhile(cell, replica))

    def made_meanwhile(self, cell: Cell, replica: Path | None) -> Record | None:
        return None if self.store.refresh or replica else self.store.result(cell.id, cell.code)
