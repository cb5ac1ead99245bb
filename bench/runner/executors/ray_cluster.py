"""Running cells side by side on a Ray cluster. Only the machine that starts the run keeps anything."""

from __future__ import annotations

import logging
import os
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import BaseFileLock, Timeout

from bench.common.errors import InputError
from bench.common.redaction import without_paths
from bench.records.schema import WRONG_INPUT, Record
from bench.records.store import Store
from bench.runner.auto import Turns
from bench.runner.callbacks import Callbacks
from bench.runner.cells import Cell
from bench.runner.executors.base import Executor
from bench.runner.executors.courier import Courier, Mirror
from bench.runner.executors.jobs import Job
from bench.runner.executors.shipping import Luggage
from bench.runner.fit.memory import Machine, fitting, footprint_of
from bench.runner.model_setup import ModelSetup
from bench.runner.provenance import blank_record

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError as error:
    raise InputError("--executor ray needs Ray. Install it, or semiopen-bench's extra `ray`.") from error

if TYPE_CHECKING:
    from bench.runner.corpus import Corpus

log = logging.getLogger(__name__)

RETRIES = 3
"""After a worker is lost. A cell that raises an error is not tried again."""
MOST_THREADS = 8
"""Of a process on a CPU. More cells at once do better than more threads for one."""
MOST_QUEUED = 256
"""Each holds a lock, and so an open file."""
PATIENCE = 30.0


class Cluster(Executor):
    def __init__(self, store: Store, plugins: Sequence[Path], shards: int, stack: ExitStack) -> None:
        super().__init__(store, plugins, shards, stack)
        if not ray.is_initialized():
            if os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0") == "0":
                os.environ.setdefault("RAY_USAGE_STATS_REPORT_URL", "")  # Ray would still report that they are off.
            try:
                ray.init(logging_level=logging.WARNING, log_to_driver=False)
            except ray.exceptions.AuthenticationError as error:
                raise InputError(
                    "The Ray cluster and this process don't share a token. Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN "
                    f"to the cluster's token, as docs/scaling.md shows. Ray says: {error}"
                ) from error
            except (ConnectionError, ValueError) as error:
                raise InputError(f"The Ray cluster can't be reached ({error}). Check RAY_ADDRESS.") from error
            stack.callback(ray.shutdown)

    def device(self, asked: str | None) -> str:
        if asked not in (None, "cpu", "cuda"):
            raise InputError(f"Ray picks each cell's devices, so --device can be cpu or cuda, and not {asked!r}.")
        return asked or ("cuda" if any(machine.gpus for machine in self.machines()) else "cpu")

    def machines(self) -> list[Machine]:
        """Ray doesn't know how much memory a GPU has."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
        return [Machine(int(node["CPU"]), node.get("memory", 0), int(node.get("GPU", 0))) for node in nodes]

    def records(
        self, cells: dict[Cell, Path | None], turns: Turns, corpora: dict[ModelSetup, Corpus], callbacks: Callbacks
    ) -> Iterator[Record]:
        # Whatever the user says of fit, Ray would wait for ever for a GPU that no node has.
        roomy = [replace(machine, memory=float("inf")) for machine in self.machines()]
        for cell in cells:
            fitting([cell], corpora[cell.setup], roomy, self.shards)
        out = self.store.folder.absolute()
        jobs = {cell: Job.of(cell, self.plugins, replica and replica.absolute()) for cell, replica in cells.items()}
        luggage = {cell: Luggage(job, cell) for cell, job in jobs.items()}
        homes = [out / "cache", out / "generations", *(job.replica for job in jobs.values() if job.replica)]
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        inputs = {path for bag in luggage.values() for path in bag.paths}
        courier = ray.remote(Courier).options(num_cpus=0, scheduling_strategy=here).remote(inputs, out, homes)
        self.stack.callback(ray.kill, courier)
        work = ray.remote(max_calls=1, max_retries=RETRIES)(_work)
        asks = {cell: self._resources(cell, corpora) for cell in cells}
        waiting, running = deque(cells), dict[Any, tuple[Cell, BaseFileLock]]()
        self.stack.callback(_call_off, running)
        while waiting or running:
            for _ in range(len(waiting)):
                if turns.needless(cell := waiting.popleft()):
                    continue
                if turns.waits(cell) or len(running) >= MOST_QUEUED:
                    waiting.append(cell)
                    continue
                lock = self.store.lock(cell.id)
                try:
                    lock.acquire(blocking=False)
                except Timeout:  # Another run is working on it.
                    waiting.append(cell)
                    continue
                if record := self.made_meanwhile(cell, cells[cell]):
                    lock.release()
                    callbacks.emit("started", cell)
                    yield record
                else:
                    asked = work.options(name=" against ".join(reversed(cell.labels)), **asks[cell])
                    running[asked.remote(replace(jobs[cell], out=out), luggage[cell], courier, self.shards)] = (
                        cell,
                        lock,
                    )
            callbacks.emit("progressed", "Cells on the cluster", len(cells) - len(waiting) - len(running), len(cells))
            if waiting and not running:
                time.sleep(1)
            done = ray.wait(list(running), timeout=PATIENCE)[0] if running else []
            for task in done:
                record = self._conclude(running[task][0], task, callbacks)
                running.pop(task)[1].release()
                yield record
            if not done and (stuck := [cell for cell, _ in running.values() if not self._can_place(asks[cell])]):
                log.warning("No node is left that can hold %d of the cells. The run waits for one.", len(stuck))

    def _can_place(self, ask: dict[str, float]) -> bool:
        return any(
            node.cpus >= ask["num_cpus"] and node.gpus >= ask["num_gpus"] and node.memory >= ask["memory"]
            for node in self.machines()
        )

    def _resources(self, cell: Cell, corpora: dict[ModelSetup, Corpus]) -> dict[str, float]:
        footprint, machines = footprint_of(cell, corpora[cell.setup], self.shards), self.machines()
        able = [m for m in machines if m.gpus >= footprint.gpus and m.memory >= footprint.memory]
        node = (
            min(able, key=lambda m: m.cpus)
            if able
            else max(machines, key=lambda m: (m.gpus >= footprint.gpus, m.memory))
        )
        cpus = node.cpus * footprint.gpus // node.gpus if footprint.gpus else min(node.cpus, MOST_THREADS * self.shards)
        return {"num_cpus": max(cpus, 1), "num_gpus": footprint.gpus, "memory": int(min(footprint.memory, node.memory))}

    def _conclude(self, cell: Cell, task: Any, callbacks: Callbacks) -> Record:
        """Observers follow one cell at a time, so they hear of each when it is over."""
        try:
            record = ray.get(task)
        except ray.exceptions.RayError as error:
            cause, record = getattr(error, "cause", error), blank_record(cell)
            kind = WRONG_INPUT if isinstance(cause, InputError) else f"{type(cause).__name__}: "
            log.error("%s against %s failed on the cluster: %s", *reversed(cell.labels), error)
            # Ray's own messages name hosts.
            told = "Its worker was lost at every try." if cause is error else str(cause)
            record.reason = without_paths(kind + told)
        callbacks.emit("started", cell)
        for point in record.curve:
            callbacks.emit("stepped", point)
        self.store.conclude(record)
        return record


def _call_off(running: dict[Any, tuple[Cell, BaseFileLock]]) -> None:
    """A cell that is cancelled gets a Ctrl-C, and so saves first."""
    try:
        for task in running:
            ray.cancel(task)
        if running:
            log.warning("The running cells are saving checkpoints. Interrupt again to stop at once.")
            ray.wait(list(running), num_returns=len(running), timeout=2 * PATIENCE)
    finally:
        for task, (_, lock) in running.items():
            ray.cancel(task, force=True)
            lock.release()


def _work(job: Job, luggage: Luggage, courier: Any, shards: int) -> Record:
    from bench.runner.corpus import Corpus
    from bench.runner.executors.sharded import run_sharded
    from bench.runner.loaded_victim import LoadedVictim
    from bench.runner.run_cell import run_cell

    def call(method: str, *arguments: Any) -> Any:
        return ray.get(getattr(courier, method).remote(*arguments))

    with tempfile.TemporaryDirectory() as folder:
        out, replica = Path(folder, "results"), Path(folder, "replica")
        mirror = Mirror(call, out, job.out)
        mirror.fetch(call("known", job.id, not job.refresh))
        own = replace(
            luggage.unpack(job, lambda *asked: call("read", *asked)), out=out, replica=job.replica and replica
        )
        cell, callbacks = own.open(), Callbacks([])
        with mirror.kept_up():
            if shards > 1:
                record = run_sharded(own, cell, shards, callbacks)
            else:
                record = run_cell(cell, LoadedVictim(cell.setup, Corpus(cell.setup), callbacks), own.replica)
            if record.status != "failed":
                cell.setup.store.drop_checkpoints(cell.id)
        if job.replica:
            Mirror(call, replica, job.replica).send()
    return record
