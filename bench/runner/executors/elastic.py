"""Runs one cell on several ranks of this machine, which torch's elastic launcher starts.

The parent and the ranks share a temporary folder. The parent writes the job there, and the ranks append messages to a
file there. Each rank runs this module as its program, so a user's script is never imported a second time.
"""

from __future__ import annotations

import logging
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from logging.handlers import QueueHandler
from pathlib import Path
from typing import Any, BinaryIO

import torch
from filelock import FileLock
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from bench.common import distributed
from bench.common.errors import InputError
from bench.records.schema import CurvePoint, Record
from bench.runner.callbacks import Callbacks, Observer
from bench.runner.cells import Cell
from bench.runner.corpus import Corpus
from bench.runner.executors.base import failed_record
from bench.runner.executors.jobs import Job
from bench.runner.loaded_victim import LoadedVictim
from bench.runner.run_cell import run_cell
from bench.training.interruption import Interruption

FATAL_SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS)
"""The signals that show why a rank died. SIGABRT is left out, since it also follows another rank's error."""


def run_sharded(job: Job, cell: Cell, shards: int, callbacks: Callbacks) -> Record:
    """Run the cell on `shards` new processes. Return rank 0's record, or the record of the first rank that fails."""
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(1) as pool:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps(job))
        (folder / "messages").touch()
        with FileLock(folder / "lock"):  # Every rank exits as soon as this lock is free.
            # On the main thread the launcher would take over Ctrl-C, and kill a rank that saves for over 30 seconds.
            launch = pool.submit(_launch, folder, shards)
            record = _follow(cell, folder, launch, callbacks)
        error = launch.exception()
    if record and record.status != "failed":
        return record
    if error and not isinstance(error, ChildFailedError):
        raise error
    # When a rank is killed, the others report only a broken connection, so the signal is the better reason.
    for rank, failure in error.failures.items() if isinstance(error, ChildFailedError) else ():
        if -failure.exitcode in FATAL_SIGNALS:
            hint = " The machine may have run out of memory." if failure.exitcode == -signal.SIGKILL else ""
            return failed_record(cell, RuntimeError(f"Rank {rank} was killed by {failure.signal_name()}.{hint}"))
    return record or failed_record(cell, RuntimeError("A rank exited with no result. Its error was printed above."))


def _launch(folder: Path, shards: int) -> None:
    """Start the ranks and wait for them. The rendezvous goes through a file, so no store listens on a port."""
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=shards,
        max_restarts=0,
        run_id=folder.name,
        rdzv_backend="c10d",
        rdzv_endpoint=str(folder / "rendezvous"),
        rdzv_configs={"store_type": "file"},
        local_addr="127.0.0.1",
        logs_specs=DefaultLogsSpecs(str(folder / "logs")),
    )
    environment = [
        f"PYTHONPATH={os.pathsep.join(sys.path)}",
        f"OMP_NUM_THREADS={max(torch.get_num_threads() // shards, 1)}",
        f"GLOO_SOCKET_IFNAME={socket.if_indextoname(1)}",  # The first interface is the loopback.
    ]
    launcher_log = logging.getLogger("torch.distributed.elastic")  # The record says better why a rank ended.
    launcher_log.handlers, launcher_log.propagate = [logging.NullHandler()], False
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    try:
        elastic_launch(config, "env")(*environment, sys.executable, "-P", "-m", __name__, str(folder))
    finally:
        os.environ.pop("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", None)


def _follow(cell: Cell, folder: Path, launch: Future[None], callbacks: Callbacks) -> Record | None:
    """Relay the ranks' messages until all have exited or one has failed, and pass Ctrl-C and SIGTERM on to rank 0."""
    record, rank_0_pid, exited, interruption = None, None, False, Interruption(enabled=True)
    with interruption, (folder / "messages").open("rb") as file:
        while not exited:
            exited = bool(wait([launch], timeout=0.1).done)
            for message in _new_messages(file):
                match message:
                    case ("pid", pid):
                        rank_0_pid = pid
                    case ("event", *event):
                        callbacks.emit(*event)
                    case ("log", entry) if logging.getLogger(entry.name).isEnabledFor(entry.levelno):
                        logging.getLogger(entry.name).handle(entry)
                    case ("refused", reason):
                        raise InputError(reason)
                    case ("crashed", reason):
                        return record or failed_record(cell, RuntimeError(reason))
                    case ("unfinished", result):
                        return result
                    case ("finished", result):
                        record = result
            if interruption.signal and rank_0_pid and not (exited or record):
                with suppress(ProcessLookupError):
                    os.kill(rank_0_pid, signal.SIGINT)
                rank_0_pid = None
    return record


def _new_messages(file: BinaryIO) -> Iterator[Any]:
    """Yield the messages that have been appended whole since the last call."""
    while True:
        start = file.tell()
        try:
            yield pickle.load(file)
        except (EOFError, pickle.UnpicklingError):
            file.seek(start)
            return


class _ToParent(Observer, QueueHandler):
    """Sends a rank's progress and log messages to the parent."""

    def __init__(self, folder: Path) -> None:
        logging.Handler.__init__(self)
        self._file = (folder / "messages").open("ab", buffering=0)

    def send(self, *message: object) -> None:
        self._file.write(pickle.dumps(message))

    def enqueue(self, record: logging.LogRecord) -> None:
        self.send("log", record)

    def progressed(self, activity: str, done: float, total: float) -> None:
        self.send("event", "progressed", activity, done, total)

    def stepped(self, point: CurvePoint) -> None:
        self.send("event", "stepped", point)


def _exit_with_parent(folder: Path) -> None:
    """Exit once the parent's lock is free, which it also is if the parent was killed."""
    with FileLock(folder / "lock"):
        os._exit(1)


def _run_rank(folder: Path) -> None:
    """Run one rank of the job in `folder`. It exits with the status 1 unless the record's status is `ok`."""
    threading.Thread(target=_exit_with_parent, args=[folder], daemon=True).start()
    # SLURM sends SIGTERM to every process. With the parent's signal that would make two, which skips the checkpoint.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    rank, world_size = distributed.launched() or (0, 1)
    parent, log = _ToParent(folder), logging.getLogger("bench")
    log.handlers, log.propagate = [parent], False
    log.setLevel(logging.ERROR)  # The parent has already said how the input files are read.
    logging.getLogger(Interruption.__module__).disabled = True  # The parent has already given this notice.
    try:
        job: Job = pickle.loads((folder / "job").read_bytes())
        cell, callbacks = job.open(), Callbacks([parent] if rank == 0 else [])
        with distributed.process_group(rank, world_size, cell.setup.device, (folder / "group").as_uri()):
            if rank == 0:
                parent.send("pid", os.getpid())
                log.setLevel(logging.INFO)
            record = run_cell(cell, LoadedVictim(cell.setup, Corpus(cell.setup), callbacks), job.replica)
            if record.status != "ok":
                parent.send("unfinished", record)
                raise SystemExit(1)
            if rank == 0:
                parent.send("finished", record)
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error, InputError):  # Some faults of a model show only as it loads.
            parent.send("refused", str(error))
        else:
            parent.send("crashed", f"Rank {rank} raised {type(error).__name__}: {error}")
        raise SystemExit(1) from error


if __name__ == "__main__":
    _run_rank(Path(sys.argv[1]))
