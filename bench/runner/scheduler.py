"""The loop that hands a matrix's cells to an executor, and stores their records."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from bench.records.schema import Record
from bench.runner.auto import is_needless, prerequisites
from bench.runner.callbacks import Callbacks
from bench.runner.cells import Cell
from bench.runner.executors.base import Executor

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0


def run_cells(
    cells: Sequence[Cell], executor: Executor, callbacks: Callbacks, stored: Mapping[str, Record] | None = None
) -> dict[str, Record]:
    """Run the cells in order, but for those that are `stored`, and return the records of all by id.

    A cell of `auto` waits for the earlier attacks on its defense, and is dropped if their results make it needless.
    A cell that another run has locked goes to the back of the queue, so runs on one folder divide a matrix.
    """
    store, earlier = executor.store, prerequisites(cells)
    records = dict(stored or {})
    queue = deque(cell for cell in cells if cell.id not in records)
    dropped: set[Cell] = set()
    locks: dict[Cell, ExitStack] = {}
    idle = False

    def finish(cell: Cell, record: Record) -> None:
        locks.pop(cell).close()
        records[cell.id] = record
        callbacks.emit("finished", record)

    try:
        while queue or locks:
            for _ in range(len(queue)):
                if len(locks) >= executor.capacity:
                    break
                cell = queue.popleft()
                if is_needless(cell, earlier[cell], records):
                    dropped.add(cell)
                    continue
                ready, lock = all(other.id in records or other in dropped for other in earlier[cell]), ExitStack()
                if not (ready and lock.enter_context(store.claim(cell.id))):
                    queue.append(cell)
                    continue
                locks[cell], idle = lock, False
                if record := executor.stored_result(cell):
                    callbacks.emit("started", cell)
                    finish(cell, record)
                else:
                    executor.submit(cell)
            if executor.capacity > 1:
                callbacks.emit("progressed", "Cells on the cluster", len(cells) - len(queue) - len(locks), len(cells))
            if locks and (done := executor.next_result(callbacks)):
                cell, record = done
                store.conclude(record)
                finish(cell, record)
            elif queue and not locks:
                if not idle:
                    log.info("The remaining cells depend on another run on this folder, so this run waits for it.")
                idle = True
                time.sleep(POLL_SECONDS)
    finally:
        with ExitStack() as held:  # Cancelled cells save checkpoints, so they stay locked until they have stopped.
            for lock in locks.values():
                held.push(lock)
            executor.cancel()
    return records
