"""Runs cells side by side on a Ray cluster, whose nodes all see the results folder and the run's inputs."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bench.common.errors import InputError
from bench.common.files import cache_folder
from bench.records.schema import Record
from bench.records.store import Store
from bench.runner.callbacks import Callbacks
from bench.runner.cells import Cell
from bench.runner.executors.base import Executor, failed_record
from bench.runner.executors.jobs import Job
from bench.runner.fit.memory import Machine, fitting, footprint_of
from bench.runner.model_setup import ModelSetup
from bench.runner.settings import as_list

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError as error:
    raise InputError("--executor ray needs Ray. Install it, or semiopen-bench's extra `ray`.") from error

if TYPE_CHECKING:
    from bench.runner.corpus import Corpus

log = logging.getLogger(__name__)

RETRIES = 3
"""How often a cell is tried again after its worker is lost. A cell that raises an error is not tried again."""
MAX_THREADS = 8
"""The most CPU threads that one process gets. More cells at once do better than more threads for one."""
WAIT_SECONDS = 30.0


class RayExecutor(Executor):
    """Runs each cell as a Ray task. The process that started the run stores the records."""

    capacity = 256  # Each submitted cell holds a lock, and so an open file.

    def __init__(self, store: Store, plugins: Sequence[Path], shards: int, stack: ExitStack) -> None:
        super().__init__(store, plugins, shards, stack)
        self._tasks: dict[Any, Cell] = {}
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
        """List the live nodes, with no limit on GPU memory, because Ray doesn't know how much a GPU has."""
        nodes = [node["Resources"] for node in _usable_nodes()]
        return [Machine(int(node["CPU"]), node.get("memory", 0), int(node.get("GPU", 0))) for node in nodes]

    def prepare(self, cells: Sequence[Cell], corpora: dict[ModelSetup, Corpus], replicas: dict[Cell, Path]) -> None:
        super().prepare(cells, corpora, replicas)
        # This holds even under --no-check-fit, because Ray would wait for ever for a GPU that no node has.
        unlimited = [replace(machine, memory=float("inf")) for machine in self.machines()]
        for cell in cells:
            fitting([cell], corpora[cell.setup], unlimited, self.shards)
        self._jobs = {cell: Job.of(cell, self.plugins, replicas.get(cell)) for cell in cells}
        self._requests = {cell: self._resources(cell) for cell in cells}
        self._marker = _new_marker(self.store.folder, self.stack)
        inputs = {path.expanduser().absolute() for cell, job in self._jobs.items() for path in _inputs(cell, job)}
        # Workers look for downloaded datasets in their own cache, unless they are told of this one.
        in_cache = any(path.is_relative_to(cache_folder().absolute()) for path in inputs)
        self._environment = {"BENCH_CACHE_DIR": str(cache_folder().absolute())} if in_cache else {}
        with ExitStack() as stack:
            markers = [self._marker, *(_new_marker(folder, stack) for folder in list(replicas.values())[:1])]
            _check_nodes({**{marker: marker.parent for marker in markers}, **{path: path for path in sorted(inputs)}})

    def submit(self, cell: Cell) -> None:
        work = _work.options(name=" against ".join(reversed(cell.labels)), **self._requests[cell])
        self._tasks[work.remote(self._jobs[cell], self.shards, Path.cwd(), self._environment, self._marker)] = cell

    def next_result(self, callbacks: Callbacks) -> tuple[Cell, Record] | None:
        done, _ = ray.wait(list(self._tasks), timeout=WAIT_SECONDS)
        if not done:
            if stuck := [cell for cell in self._tasks.values() if not self._can_place(self._requests[cell])]:
                log.warning("No node is left that can hold %d of the cells. The run waits for one.", len(stuck))
            return None
        cell = self._tasks.pop(done[0])
        try:
            record = ray.get(done[0])
        except ray.exceptions.RayError as error:
            log.error("%s against %s failed on the cluster: %s", *reversed(cell.labels), error)
            # Ray's own messages name hosts, so they stay out of the record.
            record = failed_record(cell, getattr(error, "cause", RuntimeError("Its worker was lost at every try.")))
        # Observers follow one cell at a time, so they hear of each cell when it is over.
        callbacks.emit("started", cell)
        for point in record.curve:
            callbacks.emit("stepped", point)
        return cell, record

    def cancel(self) -> None:
        """Send each running cell a Ctrl-C, so that it saves a checkpoint, and kill those that take too long."""
        try:
            for task in self._tasks:
                ray.cancel(task)
            if self._tasks:
                log.warning("The running cells are saving checkpoints. Interrupt again to stop at once.")
                ray.wait(list(self._tasks), num_returns=len(self._tasks), timeout=2 * WAIT_SECONDS)
        finally:
            for task in self._tasks:
                ray.cancel(task, force=True)

    def _can_place(self, request: dict[str, float]) -> bool:
        return any(
            node.cpus >= request["num_cpus"] and node.gpus >= request["num_gpus"] and node.memory >= request["memory"]
            for node in self.machines()
        )

    def _resources(self, cell: Cell) -> dict[str, float]:
        footprint, machines = footprint_of(cell, self.corpora[cell.setup], self.shards), self.machines()
        able = [m for m in machines if m.gpus >= footprint.gpus and m.memory >= footprint.memory]
        node = (
            min(able, key=lambda m: m.cpus)
            if able
            else max(machines, key=lambda m: (m.gpus >= footprint.gpus, m.memory))
        )
        cpus = node.cpus * footprint.gpus // node.gpus if footprint.gpus else min(node.cpus, MAX_THREADS * self.shards)
        return {"num_cpus": max(cpus, 1), "num_gpus": footprint.gpus, "memory": int(min(footprint.memory, node.memory))}


def _usable_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]


def _inputs(cell: Cell, job: Job) -> Iterator[Path]:
    """Yield the files and folders that a cell reads."""
    yield from job.plugins
    yield from cell.setup.data.used.values()
    for model in job.models.values():
        yield from [*model.files, *(model.adapter_base.files if model.adapter_base else ())]
    values = [job.settings.queries, job.settings.eval_data, job.settings.tasks, cell.attack.inputs().files]
    values += [value for plugin in (cell.defense, cell.attack) for _, value in plugin]
    names = [name for value in values for name in as_list(value) if name and isinstance(name, str | Path)]
    yield from (Path(name) for name in [*names, job.data] if name and os.path.exists(os.path.expanduser(name)))


def _new_marker(folder: Path, stack: ExitStack) -> Path:
    """Make a temporary file in `folder`, or in its nearest existing parent, to show which nodes share that disk."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    return Path(stack.enter_context(tempfile.NamedTemporaryFile(prefix=".ray-", dir=existing)).name)


def _check_nodes(paths: dict[Path, Path]) -> None:
    """Raise `InputError` if a node can't see one of the keys of `paths`. The message shows that key's value."""

    @ray.remote(num_cpus=0)
    def unseen(paths: Collection[Path]) -> list[Path]:
        return [path for path in paths if not os.path.exists(path)]

    tasks = {}
    for node in _usable_nodes():
        on_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        tasks[unseen.options(scheduling_strategy=on_node).remote(list(paths))] = node["NodeManagerHostname"]
    for task, host in tasks.items():
        with suppress(ray.exceptions.RayError):  # A node that was lost meanwhile gets no cell.
            if missing := ray.get(task):
                raise InputError(
                    f"The Ray node {host} doesn't share {paths[missing[0]]} with this machine. Put --out, "
                    "--save-replica, the models, the data and the plugin files on a disk that every node mounts at "
                    "the same path. HF_HOME and BENCH_CACHE_DIR say where downloads go."
                )


@ray.remote(max_calls=1, max_retries=RETRIES)
def _work(job: Job, shards: int, working_folder: Path, environment: dict[str, str], marker: Path) -> Record:
    """Run one cell in a Ray worker, which serves no other task."""
    from bench.runner.corpus import Corpus
    from bench.runner.executors.elastic import run_sharded
    from bench.runner.loaded_victim import LoadedVictim
    from bench.runner.run_cell import run_cell

    if not marker.exists():  # A node that joined during the run has not been checked.
        raise InputError("A Ray node doesn't share the results folder. Mount it at the same path on every node.")
    with suppress(OSError):  # A run that gives no relative path may start in a folder that only one machine has.
        os.chdir(working_folder)
    os.environ.update(environment)
    cell, callbacks = job.open(), Callbacks([])
    if shards > 1:
        return run_sharded(job, cell, shards, callbacks)
    return run_cell(cell, LoadedVictim(cell.setup, Corpus(cell.setup), callbacks), job.replica)
