"""Chooses the executor that runs a matrix. Ray is imported only if it is asked for."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

from bench.common import distributed
from bench.common.errors import InputError, unknown_name
from bench.records.store import Store
from bench.runner.executors.base import Executor

ExecutorName = Literal["local", "ray"]


def check_count(shards: int) -> None:
    """Raise `InputError` if the number of shards is below 1."""
    if shards < 1:
        raise InputError(f"--shards can't be {shards}. Give the number of devices that share each cell.")


@contextmanager
def open_executor(name: str, store: Store, plugins: Sequence[Path], shards: int) -> Iterator[Executor]:
    """Yield the executor that `--executor` names, and release what it holds when the block ends."""
    check_count(shards)
    if shards > 1:
        distributed.collective_timeout()  # A wrong value is refused before any rank starts.
    kind: type[Executor]
    if name == "ray":
        from bench.runner.executors.ray_cluster import RayExecutor as kind
    elif name != "local":
        raise unknown_name("executor", name, ["local", "ray"])
    elif distributed.launched():
        from bench.runner.executors.local import TorchrunExecutor as kind
    else:
        from bench.runner.executors.local import LocalExecutor as kind
    with ExitStack() as stack:
        yield kind(store, plugins, shards, stack)
