"""A thin layer over `torch.distributed`, for the ranks that share one cell. It also works in a single process."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from bench.common.errors import InputError

T = TypeVar("T")

FAILURE_TIMEOUT = timedelta(seconds=10)
"""How long a rank that has failed waits to learn whether all the others have failed too."""

_rank, _world_size = 0, 1
_failure_group: Any = None


def rank() -> int:
    return _rank


def world_size() -> int:
    return _world_size


def launched() -> tuple[int, int] | None:
    """Return this process's rank and the world size, if torch's launcher started it as one of several."""
    if "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return None


@contextmanager
def alone() -> Iterator[None]:
    """Run the block as a single process, so that nothing in it waits for the other ranks."""
    global _rank, _world_size
    before, (_rank, _world_size) = (_rank, _world_size), (0, 1)
    try:
        yield
    finally:
        _rank, _world_size = before


def on_this_machine(total: int) -> int:
    """Return how many of the `total` ranks run on this machine."""
    return int(os.environ["LOCAL_WORLD_SIZE"]) if launched() else total


def collective_timeout() -> timedelta:
    """Return how long a rank waits for the others in a collective. BENCH_COLLECTIVE_TIMEOUT gives it in seconds."""
    seconds = os.environ.get("BENCH_COLLECTIVE_TIMEOUT") or "1800"
    if not (seconds.isdecimal() and 0 < int(seconds) < 10**9):
        raise InputError(f"BENCH_COLLECTIVE_TIMEOUT can't be {seconds!r}. Give a number of seconds, such as 7200.")
    return timedelta(seconds=int(seconds))


@contextmanager
def printing_to_stderr() -> Iterator[None]:
    """Keep what native code prints out of the results. In torch 2.10, Gloo announces each new group on stdout."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


@contextmanager
def process_group(rank: int, world_size: int, device: str, init_method: str = "env://") -> Iterator[None]:
    """Join torch's default process group for the length of the block."""
    import torch
    import torch.distributed as dist

    global _rank, _world_size, _failure_group
    if device.startswith("cuda"):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    backend = "cpu:gloo,cuda:nccl" if device.startswith("cuda") else "gloo"
    with printing_to_stderr():
        dist.init_process_group(backend, init_method, collective_timeout(), world_size, rank)
        _failure_group = dist.new_group(backend="gloo", timeout=FAILURE_TIMEOUT)
    _rank, _world_size = rank, world_size
    try:
        yield
    finally:
        _rank, _world_size, _failure_group = 0, 1, None
    dist.destroy_process_group()  # An error skips this, because NCCL would wait for ranks that are in a collective.


def all_gather(value: T) -> list[T]:
    """Return every rank's `value`, in the order of the ranks."""
    if world_size() == 1:
        return [value]
    import torch.distributed as dist

    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def broadcast(value: T) -> T:
    """Return rank 0's `value` on every rank."""
    return all_gather(value if rank() == 0 else None)[0]  # type: ignore[return-value]


def barrier() -> None:
    """Wait until every rank has come here."""
    all_gather(None)


def all_failed_with(reason: str | None) -> bool:
    """Tell whether every rank calls this with the same `reason` within `FAILURE_TIMEOUT`.

    It uses a group of its own, because a rank that has not failed may be waiting in a collective of the default group.
    """
    import torch.distributed as dist

    reasons: list[Any] = [None] * world_size()
    try:
        dist.all_gather_object(reasons, reason, _failure_group)
    except RuntimeError:
        return False
    return set(reasons) == {reason}
