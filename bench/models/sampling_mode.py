"""Suspending the dispatch mode that makes a defense's random draws come from a cipher."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode_temporarily


class SamplingMode(TorchDispatchMode):
    """The base class of serving's `CipherMode`, by which the layers below serving recognise it."""


@contextmanager
def outside_cipher_mode() -> Iterator[None]:
    """Suspend an active cipher mode, which slows every operator, while the harness does work that draws no secret."""
    if not isinstance(_get_current_dispatch_mode(), SamplingMode):
        yield
        return
    with _pop_mode_temporarily(), torch.random.fork_rng([]):
        yield
