"""Compiling a training step's layers and loss with `torch.compile`, and running them uncompiled where that fails."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

log = logging.getLogger(__name__)

MOST_VERSIONS = 64
"""A function is compiled anew for each architecture, dtype and set of trained weights, but not for each shape."""
_active: ContextVar[Compiler | None] = ContextVar("compiler", default=None)


class Compiler:
    """Runs the functions that are given to `call` in compiled form, while it is `active`."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._failed: set[Hashable] = set()

    @contextmanager
    def active(self) -> Iterator[None]:
        from torch._dynamo import config as dynamo
        from torch.fx.experimental import _config as shapes

        token = _active.set(self)
        try:
            with (
                # A float such as a norm's epsilon would otherwise become an input that lies on the host.
                dynamo.patch(recompile_limit=MOST_VERSIONS, specialize_float=True),
                # Duck sizing would tie together two sizes that happen to be equal in the first pass.
                shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
            ):
                yield
        finally:
            _active.reset(token)

    def run(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        # The served model may have modules that can't be compiled, which says nothing of the replica.
        kind = (function, torch.is_grad_enabled())
        if kind in self._failed:
            return function(*arguments)
        try:
            return _compiled(function, self._backend)(*arguments)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            reason = str(error)
        result = function(*arguments)  # An error that is not the compiler's is raised here.
        if not self._failed:
            report_failure(reason)
        self._failed.add(kind)
        return result


def call(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Call `function`, in compiled form if a `Compiler` is active."""
    compiler = _active.get()
    return compiler.run(function, *arguments) if compiler else function(*arguments)


def is_compiling() -> bool:
    """Whether a `Compiler` is active."""
    return _active.get() is not None


def report_failure(reason: str) -> None:
    log.warning(
        "torch.compile failed, so training goes on more slowly, with the same result. It needs Triton and a C "
        "compiler. The error was: %s",
        reason.strip().partition("\n")[0],
    )


@cache
def _compiled(function: Callable[..., Tensor], backend: str) -> Callable[..., Tensor]:
    """A layer is an argument of `function`, so all the layers of all replicas share what is compiled for one."""
    return torch.compile(function, backend=backend, dynamic=True, fullgraph=True)
