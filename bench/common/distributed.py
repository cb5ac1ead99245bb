"""The processes that share one cell. All run the same code, so whatever could differ between them is agreed on here."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

_place = (0, 1)


def rank() -> int:
    return _place[0]


def world_size() -> int:
    return _place[1]


def launched() -> tuple[int, int] | None:
    """This process's number and how many there are, if torchrun started several."""
    if "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return None


def on_this_machine(total: int) -> int:
    return int(os.environ["LOCAL_WORLD_SIZE"]) if launched() else total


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
def joined(own: int, total: int, device: str, meeting: str = "env://") -> Iterator[None]:
    import torch
    import torch.distributed as dist

    global _place
    if device.startswith("cuda"):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) if launched() else own)
    backend = "cpu:gloo,cuda:nccl" if device.startswith("cuda") else "gloo"
    with printing_to_stderr():
        dist.init_process_group(backend, meeting, rank=own, world_size=total)
    _place = (own, total)
    try:
        yield
    finally:
        _place = (0, 1)
        dist.destroy_process_group()


def all_gather(value: T) -> list[T]:
    if world_size() == 1:
        return [value]
    import torch.distributed as dist

    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def broadcast(value: T) -> T:
    """The first process's value."""
    return all_gather(value if rank() == 0 else None)[0]  # type: ignore[return-value]
