"""Runs the cells of a matrix that have no stored result: it checks them all first, and then climbs rung by rung."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from bench.common.errors import InputError
from bench.common.files import check_empty
from bench.records.local_commands import save_local_command
from bench.records.schema import Record
from bench.runner.auto import needless_cells
from bench.runner.callbacks import Callbacks
from bench.runner.cells import Cell
from bench.runner.executors.base import Executor
from bench.runner.model_setup import ModelSetup
from bench.runner.provenance import local_command
from bench.runner.refusals import Refusals
from bench.runner.scheduler import run_cells

if TYPE_CHECKING:
    from bench.runner.corpus import Corpus

log = logging.getLogger(__name__)


@dataclass
class MatrixRunner:
    """Runs cells on one executor. It may be given more cells later, and never runs one twice."""

    executor: Executor
    callbacks: Callbacks
    data_dir: str | Path | None = None
    refusals: Refusals = field(default_factory=lambda: Refusals(several=False))
    check_fit: bool = True
    replicas: Path | None = None
    """The folder in which the cells' replicas are saved."""
    records: dict[str, Record] = field(default_factory=dict)
    """The records so far, by id."""
    corpora: dict[ModelSetup, Corpus] = field(default_factory=dict)
    _taken_up: set[str] = field(default_factory=set)
    """The ids of the cells that have been checked, whether or not they could then run."""

    def pending(self, cells: Sequence[Cell]) -> list[Cell]:
        """Look the cells up in the store, and return those that are still to run, unless a result makes it needless."""
        store = self.executor.store
        # Records are read even under `--force`, so that one of a later format raises an error and is not overwritten.
        there = set(store.ids()) - self.records.keys()
        stored = {
            cell.id: record for cell in cells if cell.id in there and (record := store.result(cell.id, cell.code))
        }
        # A record holds no weights, so a replica that is to be saved is trained again.
        self.records |= self.executor.agree(cells, {} if store.refresh or self.replicas else stored)
        for cell in self._wanted(cells) if self.executor.reports else ():
            if words := local_command(cell, self.data_dir):
                save_local_command(store.folder, cell.id, words)
        return self._new(cells)

    def run(self, cells: Sequence[Cell], pending: Sequence[Cell]) -> None:
        """Run the `pending` ones of `cells`, and any on a higher rung that their results call for."""
        self.callbacks.emit("planned", pending, len(self.results(cells)))
        waiting = self._checked(pending)
        if waiting and self.replicas and self.executor.reports:
            check_empty(self.replicas, "--save-replica")
        while waiting:
            rung = min(cell.rung for cell in waiting)
            now = [cell for cell in cells if cell in waiting and cell.rung == rung]
            folders = _replica_folders(now, self.replicas, alone=len(pending) == 1)
            self.executor.prepare(now, self.corpora, folders)
            known = [cell for cell in cells if cell.id in self.records or (cell in waiting and cell.rung == rung)]
            self.records |= run_cells(known, self.executor, self.callbacks, self.records)
            waiting = {cell for cell in self._wanted(cells) if cell in waiting and cell.rung > rung}
            waiting |= self._checked(self._new(cells))

    def results(self, cells: Sequence[Cell]) -> list[Record]:
        """Return the records that these cells have, but for those that an earlier result makes needless."""
        return [self.records[cell.id] for cell in self._wanted(cells) if cell.id in self.records]

    def _wanted(self, cells: Sequence[Cell]) -> list[Cell]:
        needless = needless_cells(cells, self.records)
        return [cell for cell in cells if cell not in needless]

    def _new(self, cells: Sequence[Cell]) -> list[Cell]:
        return [cell for cell in self._wanted(cells) if cell.id not in self.records and cell.id not in self._taken_up]

    def _checked(self, cells: Sequence[Cell]) -> set[Cell]:
        """Check every cell, and return those that can run."""
        if not cells:  # A run that is wholly stored is spared the slow imports below.
            return set()
        from bench.runner.corpus import Corpus
        from bench.runner.preflight import check_cell

        self._taken_up |= {cell.id for cell in cells}
        executor, runnable = self.executor, set()
        for setup in dict.fromkeys(cell.setup for cell in cells):
            with self.refusals.of(setup.settings.model):
                corpus, own = self.corpora.get(setup) or Corpus(setup), [cell for cell in cells if cell.setup is setup]
                for cell in own:
                    check_cell(cell, corpus, executor.shards)
                runnable.update(self._fitting(own, corpus) if self.check_fit else own)
                self.corpora[setup] = corpus
        return runnable

    def _fitting(self, cells: Sequence[Cell], corpus: Corpus) -> list[Cell]:
        from bench.runner.fit.memory import fitting

        try:
            return fitting(cells, corpus, self.executor.machines(), self.executor.shards)
        except InputError as error:
            # If only attacks of `auto` are left and none fits, the results that the others gave are still wanted.
            has_results = any(r.provenance.model_digest == cells[0].setup.source.digest for r in self.records.values())
            if not (has_results and all(cell.auto for cell in cells)):
                raise
            log.warning("`auto` leaves out %d cells. %s", len(cells), error)
            return []


def _replica_folders(cells: Sequence[Cell], folder: Path | None, alone: bool) -> dict[Cell, Path]:
    """Give each cell a subfolder for its replica. A cell that is `alone` in its run gets `folder` itself."""
    if folder is None:
        return {}
    named = {cell: folder / f"{cell.defense.name}_{cell.attack.name}_{cell.id}" for cell in cells}
    return {cell: folder if alone and not cell.rung else own for cell, own in named.items()}
