"""Noticing that a plugin seeds a generator of its own with a number small enough to guess."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

GUESSABLE = 2**100
NOT_PLUGINS = ("bench.api.", "bench.models.", "bench.runner.", "bench.workflows.", "numpy", "scipy", "sklearn")
"""Their seeds draw calibration data, redrawn weights and the starts of solvers."""


@contextmanager
def own_seeds(shift: int = 0) -> Iterator[list[int]]:
    """Yields the seeds that plugins give in the block. With a `shift`, each is changed, and so draws other numbers."""
    seeds: list[int] = []

    def shifted(seed: Any, caller: FrameType | None) -> Any:
        while caller and caller.f_globals.get("__name__") == "random":
            caller = caller.f_back
        ours = not caller or caller.f_globals.get("__name__", "").startswith(NOT_PLUGINS)
        if ours or not isinstance(seed, int | np.integer) or abs(int(seed)) >= GUESSABLE:
            return seed
        seeds.append(int(seed))
        return int(seed) ^ shift

    def watch(frame: FrameType, event: str, called: Any) -> None:
        """torch's generator is a compiled type, and can't be patched."""
        if event == "c_return" and called.__name__ == "manual_seed" and isinstance(called.__self__, torch.Generator):
            seed = called.__self__.initial_seed()
            if (other := shifted(seed, frame)) != seed:
                called.__self__.manual_seed(other)

    def watched(seeding: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **named: Any) -> Any:
            caller = sys._getframe(1)
            return seeding(
                *(shifted(a, caller) for a in arguments), **{k: shifted(v, caller) for k, v in named.items()}
            )

        return call

    with ExitStack() as stack:
        for owner, name in [(np.random, "default_rng"), (np.random, "seed"), (random, "seed"), (random.Random, "seed")]:
            stack.enter_context(patch.object(owner, name, watched(getattr(owner, name))))
        stack.callback(sys.setprofile, sys.getprofile())
        sys.setprofile(watch)
        yield seeds
