"""Detecting a defense's draws from a predictable generator: numpy's, Python's, or a torch one that it seeds."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any
from unittest.mock import patch

import numpy as np

from bench.serving.cipher.mode import CipherMode

INTERMEDIARIES = ("random", "numpy", "scipy._lib", "scipy.stats", "contextlib")
"""Modules that draw for whoever calls them."""
HARNESS = ("bench.api", "bench.data", "bench.models", "bench.runner", "bench.serving", "bench.workflows")
NOT_PLUGINS = (*HARNESS, "scipy", "sklearn")
"""Packages whose draws are no defense's secrets: calibration data, redrawn weights and solvers' starting points."""
TWISTER_WORDS = 624


class OtherGenerators:
    """Detects draws that don't come from the cipher. With `vary`, it also changes the numbers that they give."""

    def __init__(self, vary: bool = False) -> None:
        self._vary = vary
        self.used = False
        self.made_random_state = False
        """Whether it made a `numpy.random.RandomState`, whose numbers can't be varied from outside."""

    @contextmanager
    def watching(self, mode: CipherMode) -> Iterator[None]:
        """Watch the draws that are made in the block, and set `used` if any bypasses the cipher."""
        mode.replaces_other_generators = self._vary
        seed, profiler = np.random.seed, sys.getprofile()

        def seed_and_skip(*arguments: Any, **named: Any) -> None:
            seed(*arguments, **named)
            np.random.random_sample(int(self._vary))

        np.random.random_sample(int(self._vary))
        before = _numpys_state()
        with patch.object(np.random, "seed", seed_and_skip):
            sys.setprofile(self._on_event)  # The generators are compiled types, which can't be patched.
            try:
                yield
            finally:
                sys.setprofile(profiler)
        self.used |= mode.saw_other_generators or _numpys_state() != before

    def _on_event(self, frame: FrameType, event: str, value: Any) -> None:
        if event == "c_call" and value.__name__ in ("random", "getrandbits"):
            if isinstance(value.__self__, random.Random) and _is_plugin(frame):
                self.used = True
                if self._vary:
                    value.__self__.random()
        elif event == "return" and type(value) is np.ndarray and _seeds_numpy(frame) and _is_plugin(frame):
            self.used = True
            self.made_random_state |= len(value) == TWISTER_WORDS
            if self._vary:
                np.invert(value, out=value)


def _seeds_numpy(frame: FrameType) -> bool:
    """Whether this is the decorator around `SeedSequence.generate_state`, which each new generator of numpy's calls."""
    if frame.f_code.co_name != "inner":
        return False
    return any(isinstance(argument, np.random.SeedSequence) for argument in frame.f_locals.get("args", ()))


def _is_plugin(frame: FrameType) -> bool:
    """Whether the draw is for a plugin, and not for the harness, a solver, or a library that is being imported."""
    while frame.f_back and frame.f_code.co_name != "<module>" and _is_in(frame, INTERMEDIARIES):
        frame = frame.f_back
    return frame.f_code.co_name != "<module>" and not _is_in(frame, NOT_PLUGINS)


def _is_in(frame: FrameType, packages: tuple[str, ...]) -> bool:
    return f"{frame.f_globals.get('__name__')}.".startswith(tuple(f"{package}." for package in packages))


def _numpys_state() -> bytes:
    state: Any = np.random.get_state()
    return repr(state[2:]).encode() + bytes(state[1])
