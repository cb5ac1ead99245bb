"""The device, the precision, and the allocator."""

import ctypes
import mmap
import os
import platform
from functools import cache

import psutil
import torch

from bench.errors import InputError

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4
_HUGE_HEAP_BYTES = 8 * 2**30
KEPT_KERNELS = 64
"""oneDNN keeps one for each shape, and nearly every pass has new shapes. Its usual 1,024 fragment gigabytes of heap."""


def choose_device(asked: str | None) -> str:
    if asked is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.zeros(1, device=asked).item()
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device {asked!r} can't be used here: {error} Try --device cpu.") from error
    return asked


def check_shards(device: str, shards: int) -> str:
    if shards > 1 and device not in ("cpu", "cuda"):
        raise InputError(f"A sharded cell can't run on {device!r}. Give --device cuda, and set CUDA_VISIBLE_DEVICES.")
    if shards > 1 and device == "cuda" and (found := torch.cuda.device_count()) < shards:
        raise InputError(f"{shards} shards need as many GPUs, and there are {found}. Lower --shards.")
    return device


def has_native_bfloat16(device: str) -> bool:
    """Without hardware support, bfloat16 products can be a hundred times slower than float32 ones."""
    if device.startswith("cuda"):
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return device == "cpu" and torch.cpu._is_avx512_bf16_supported()


def describe_hardware(device: str) -> str:
    if device.startswith("cuda"):
        return torch.cuda.get_device_name(device) if torch.cuda.is_available() else device  # It is a worker's.
    return f"{device} {platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


@cache
def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back, only to fault them in again at the next step.

    The heap's next stretch is also marked for huge pages, which takes up addresses and no memory.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # Read at the first product.
        os.environ.setdefault(name, str(KEPT_KERNELS))
    if platform.libc_ver()[0] != "glibc":
        return
    libc, size = ctypes.CDLL(None), min(psutil.virtual_memory().total // 2, _HUGE_HEAP_BYTES)
    libc.mallopt(_M_MXFAST, 0)  # Small freed blocks would otherwise keep the large ones between them from merging.
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.valloc.restype = ctypes.c_void_p
    if block := ctypes.c_void_p(libc.valloc(ctypes.c_size_t(size))):
        libc.madvise(block, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(block)
