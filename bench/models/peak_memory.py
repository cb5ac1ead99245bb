"""Measures the most memory that a stretch of work holds."""

from __future__ import annotations

import threading

import psutil
import torch

SAMPLE_SECONDS = 0.05


class PeakMemory:
    """The peak bytes between `start` and `stop`: those of torch's tensors on a GPU, or else the resident set size.

    The resident set is sampled, because the operating system's own peak covers the process's whole life.
    """

    def __init__(self, device: str) -> None:
        self._gpu = device if device.startswith("cuda") else None
        self._stopped = threading.Event()
        self._stopped.set()
        self._peak = 0

    def start(self) -> None:
        self._stopped.clear()
        if self._gpu:
            torch.cuda.reset_peak_memory_stats(self._gpu)
        else:
            threading.Thread(target=self._sample_until_stopped, daemon=True).start()

    def stop(self) -> None:
        self._sample()
        self._stopped.set()

    def include(self, peak: int | None) -> None:
        """Count the peak of an earlier process too, for work that resumes."""
        self._peak = max(self._peak, peak or 0)

    @property
    def bytes(self) -> int | None:
        """The peak so far, or None before `start`."""
        self._sample()
        return self._peak or None

    def _sample(self) -> None:
        if not self._stopped.is_set():
            self.include(
                torch.cuda.max_memory_allocated(self._gpu) if self._gpu else psutil.Process().memory_info().rss
            )

    def _sample_until_stopped(self) -> None:
        while not self._stopped.wait(SAMPLE_SECONDS):
            self._sample()
