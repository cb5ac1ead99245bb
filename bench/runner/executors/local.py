"""Running cells one after another on this machine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from bench.common import distributed
from bench.common.errors import InputError
from bench.common.redaction import without_paths
from bench.models.hardware import check_shards, choose_device
from bench.records.schema import WRONG_INPUT, Record
from bench.records.store import Store
from bench.runner.auto import Turns
from bench.runner.callbacks import Callbacks
from bench.runner.cells import Cell
from bench.runner.executors.base import Executor
from bench.runner.model_setup import ModelSetup

if TYPE_CHECKING:
    from bench.runner.corpus import Corpus
    from bench.runner.fit.memory import Machine


class Local(Executor):
    def device(self, asked: str | None) -> str:
        return check_shards(choose_device(asked), self.shards)

    def machines(self) -> list[Machine]:
        from bench.runner.fit.memory import Machine

        return [Machine.here(self.store.folder)]

    def records(
        self, cells: dict[Cell, Path | None], turns: Turns, corpora: dict[ModelSetup, Corpus], callbacks: Callbacks
    ) -> Iterator[Record]:
        from bench.runner.executors.jobs import Job
        from bench.runner.executors.sharded import run_sharded
        from bench.runner.loaded_victim import LoadedVictim
        from bench.runner.provenance import blank_record
        from bench.runner.run_cell import run_cell

        spawns = self.shards > distributed.world_size()
        jobs = {cell: Job.of(cell, self.plugins, replica) for cell, replica in cells.items() if spawns}
        loaded = None
        refused: dict[ModelSetup, InputError] = {}
        for cell, replica in cells.items():
            if turns.needless(cell):
                continue
            with self.claim(cell, replica) as record:
                callbacks.emit("started", cell)
                try:
                    if not record and cell.setup in refused:
                        raise refused[cell.setup]
                    if not record and spawns:
                        record = run_sharded(jobs[cell], cell, self.shards, callbacks)
                    elif not record:
                        if loaded is None or loaded.setup is not cell.setup:
                            loaded = None  # One victim at a time.
                            loaded = LoadedVictim(cell.setup, corpora[cell.setup], callbacks)
                        record = run_cell(cell, loaded, replica)
                        if record.status != "ok" and not loaded.intact:
                            loaded = None
                except InputError as error:  # Some faults of a model show only as it loads.
                    if len(corpora) == 1:
                        raise
                    refused[cell.setup], record = error.with_traceback(None), blank_record(cell)
                    record.reason = without_paths(f"{WRONG_INPUT}{error}")
                self.store.conclude(record)
            yield record


class Launched(Local):
    """One of the processes that torchrun started, perhaps on several machines. Each runs the whole command."""

    def __init__(self, store: Store, plugins: Sequence[Path], shards: int, stack: ExitStack) -> None:
        self._own, total = distributed.launched() or (0, 1)
        if shards not in (1, total):
            raise InputError(
                f"torchrun started {total} processes, and each cell is spread over all. Leave out --shards."
            )
        super().__init__(store, plugins, total, stack)
        self.reports = self._own == 0

    def device(self, asked: str | None) -> str:
        return check_shards(choose_device(asked), distributed.on_this_machine(self.shards))

    def agree(self, cells: list[Cell], pending: list[Cell]) -> list[Cell]:
        self.stack.enter_context(distributed.joined(self._own, self.shards, cells[0].setup.device))
        if len(set(distributed.all_gather(tuple((cell.id, cell.code) for cell in cells)))) > 1:
            raise InputError("The processes have different cells. Give every machine the same release, model and data.")
        wanted = distributed.broadcast({cell.id for cell in pending})
        return [cell for cell in cells if cell.id in wanted]
