"""Running one cell in several processes of this machine. This one is the first, and starts the others."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

from bench.common import distributed
from bench.records.schema import Record
from bench.runner.callbacks import Callbacks
from bench.runner.cells import Cell
from bench.runner.corpus import Corpus
from bench.runner.executors.jobs import Job
from bench.runner.loaded_victim import LoadedVictim
from bench.runner.run_cell import run_cell

PARTING_SECONDS = 30


def run_sharded(job: Job, cell: Cell, shards: int, callbacks: Callbacks) -> Record:
    threads = torch.get_num_threads()
    each = max(threads // shards, 1)
    with ExitStack() as stack:
        meeting = Path(stack.enter_context(tempfile.TemporaryDirectory()), "meeting").as_uri()
        stack.callback(torch.set_num_threads, threads)
        torch.set_num_threads(each)
        others = [stack.enter_context(_started((job, own, shards, meeting), each)) for own in range(1, shards)]
        # A process that died on its way would otherwise be waited for.
        if not all(other.stdout and other.stdout.readline() for other in others):
            raise RuntimeError("Another process ended before it began. Its error is above.")
        return _as_process(job, cell, (0, shards, meeting), callbacks)


def _as_process(job: Job, cell: Cell, place: tuple[int, int, str], callbacks: Callbacks) -> Record:
    own, total, meeting = place
    cell.setup.store.forget()
    with distributed.joined(own, total, cell.setup.device, meeting):
        return run_cell(cell, LoadedVictim(cell.setup, Corpus(cell.setup), callbacks), job.replica)


@contextmanager
def _started(orders: object, threads: int) -> Iterator[subprocess.Popen[bytes]]:
    """In a session of its own, so that Ctrl-C reaches only the first process, which tells the others."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": str(threads)}
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
    ) as process:
        try:
            assert process.stdin
            process.stdin.write(pickle.dumps(orders))
            process.stdin.close()
            yield process
        finally:
            with suppress(subprocess.TimeoutExpired):
                process.wait(PARTING_SECONDS)
            process.kill()


def _main() -> None:
    job, *place = pickle.load(sys.stdin.buffer)
    cell = job.open()
    print("ready", flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    with suppress(KeyboardInterrupt):
        _as_process(job, cell, tuple(place), Callbacks([]))


if __name__ == "__main__":
    _main()
