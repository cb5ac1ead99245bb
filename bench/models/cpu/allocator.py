"""Tunes the process's memory allocator for running models on a CPU. Importing this module doesn't import torch."""

import ctypes
import mmap
import os
import platform
from functools import cache

import psutil

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4
_HUGE_HEAP_BYTES = 8 * 2**30
KEPT_KERNELS = 64
"""How many kernels oneDNN caches. Nearly every pass has new shapes, so its default of 1,024 fragments the heap."""


@cache
def tune_allocator() -> None:
    """Make glibc keep freed memory, so that each training step doesn't fault its large tensors in again.

    This changes the whole process for good, so only the `bench` command calls it, and never the Python API.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # oneDNN reads these at its first product.
        os.environ.setdefault(name, str(KEPT_KERNELS))
    if platform.libc_ver()[0] != "glibc":
        return
    libc, size = ctypes.CDLL(None), min(psutil.virtual_memory().total // 2, _HUGE_HEAP_BYTES)
    libc.mallopt(_M_MXFAST, 0)  # Small freed blocks would otherwise keep the large ones between them from merging.
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    # Mark the heap's next stretch for huge pages. This reserves addresses, and uses no memory.
    libc.valloc.restype = ctypes.c_void_p
    if block := ctypes.c_void_p(libc.valloc(ctypes.c_size_t(size))):
        libc.madvise(block, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(block)
