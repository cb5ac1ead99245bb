"""Runs cells one after another, on this machine or as one of torchrun's ranks."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from bench.common import distributed
from bench.common.errors import InputError
from bench.models.hardware import check_shards, choose_device
from bench.records.schema import Record
from bench.records.store import Store
from bench.runner.callbacks import Callbacks
from bench.runner.cells import Cell
from bench.runner.executors.base import Executor, failed_record
from bench.runner.executors.jobs import Job
from bench.runner.model_setup import ModelSetup

# A run that is wholly stored must not import transformers, so the methods import these when they need them.
if TYPE_CHECKING:
    from bench.runner.corpus import Corpus
    from bench.runner.fit.memory import Machine
    from bench.runner.loaded_victim import LoadedVictim


class LocalExecutor(Executor):
    """Runs each cell in this process, which keeps the victim loaded. With `--shards`, it starts ranks for each cell."""

    _loaded: LoadedVictim | None = None
    _last_status = "ok"

    def device(self, asked: str | None) -> str:
        return check_shards(choose_device(asked), self.shards)

    def machines(self) -> list[Machine]:
        from bench.runner.fit.memory import Machine

        return [Machine.here(self.store.folder)]

    def adopt(self, loaded: LoadedVictim) -> bool:
        self._loaded = loaded if self.shards == 1 else None  # Ranks load their own shards.
        return self._loaded is not None

    def prepare(self, cells: Sequence[Cell], corpora: dict[ModelSetup, Corpus], replicas: dict[Cell, Path]) -> None:
        super().prepare(cells, corpora, replicas)
        starts_ranks = self.shards > distributed.world_size()
        self._jobs = {cell: Job.of(cell, self.plugins, replicas.get(cell)) for cell in cells if starts_ranks}
        self._refused: dict[ModelSetup, InputError] = {}

    def submit(self, cell: Cell) -> None:
        self._submitted = cell

    def next_result(self, callbacks: Callbacks) -> tuple[Cell, Record]:
        cell = self._submitted
        callbacks.emit("started", cell)
        if cell.setup not in self._refused:
            try:
                return cell, self._run(cell, callbacks)
            except InputError as error:  # Some faults of a model show only as it loads.
                if len(self.corpora) == 1:
                    raise
                self._refused[cell.setup] = error.with_traceback(None)
        return cell, failed_record(cell, self._refused[cell.setup])

    def _run(self, cell: Cell, callbacks: Callbacks) -> Record:
        if cell in self._jobs:
            from bench.runner.executors.elastic import run_sharded

            return run_sharded(self._jobs[cell], cell, self.shards, callbacks)
        from bench.runner.run_cell import run_cell

        # Hashing a sharded victim is a collective, so it can't be done until every rank has left the last cell.
        if self._loaded and self._last_status != "ok" and not self._loaded.intact:
            self._loaded = None
        record = run_cell(cell, self._victim(cell.setup, callbacks), self.replicas.get(cell))
        self._last_status = record.status
        return record

    def _victim(self, setup: ModelSetup, callbacks: Callbacks) -> LoadedVictim:
        """Return the victim of `setup`. Its weights are read from disk only if they are not the ones in memory."""
        from bench.runner.loaded_victim import LoadedVictim

        if self._loaded is None or self._loaded.setup is not setup:
            network = self._loaded.network if self._loaded and _has_weights_of(self._loaded, setup) else None
            self._loaded = None  # This frees the last victim before the next one is loaded.
            self._loaded = LoadedVictim(setup, self.corpora[setup], callbacks, network)
        return self._loaded


def _has_weights_of(loaded: LoadedVictim, setup: ModelSetup) -> bool:
    old = loaded.setup
    return (old.source, old.device, old.dtype) == (setup.source, setup.device, setup.dtype) and loaded.intact


class TorchrunExecutor(LocalExecutor):
    """Runs each cell as one of the ranks that torchrun started. Every rank runs the whole command."""

    def __init__(self, store: Store, plugins: Sequence[Path], shards: int, stack: ExitStack) -> None:
        self._rank, world_size = distributed.launched() or (0, 1)
        if shards not in (1, world_size):
            raise InputError(
                f"torchrun started {world_size} processes, and each cell is spread over all. Leave out --shards."
            )
        super().__init__(store, plugins, world_size, stack)
        self.reports, self._joined = self._rank == 0, False

    def device(self, asked: str | None) -> str:
        return check_shards(choose_device(asked), distributed.on_this_machine(self.shards))

    def agree(self, cells: Sequence[Cell], stored: dict[str, Record]) -> dict[str, Record]:
        if not self._joined:
            self.stack.enter_context(distributed.process_group(self._rank, self.shards, cells[0].setup.device))
            self._joined = True
        if len(set(distributed.all_gather(tuple((cell.id, cell.code) for cell in cells)))) > 1:
            raise InputError("The processes have different cells. Give every machine the same release, model and data.")
        return distributed.broadcast(stored)

    def next_result(self, callbacks: Callbacks) -> tuple[Cell, Record]:
        cell, record = super().next_result(callbacks)
        if record.status == "failed" and not distributed.all_failed_with(record.reason):
            # The other ranks may be waiting for this one in a collective. When it exits, torchrun ends them.
            raise RuntimeError(f"Rank {self._rank} failed without the others, so the run ends. {record.reason}")
        return cell, record
