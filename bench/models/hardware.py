"""The device, the precision, and the allocator."""

import ctypes
import platform

import torch

from bench.errors import InputError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def choose_device(asked: str | None) -> str:
    if asked is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.zeros(1, device=asked).item()
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device {asked!r} can't be used here: {error} Try --device cpu.") from error
    return asked


def has_native_bfloat16(device: str) -> bool:
    """Without hardware support, bfloat16 products can be a hundred times slower than float32 ones."""
    if device.startswith("cuda"):
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device == "cpu" and torch.cpu._is_avx512_bf16_supported()


def describe_hardware(device: str) -> str:
    if device.startswith("cuda"):
        return torch.cuda.get_device_name(device)
    return f"{device} {platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back, only to fault them in again at the next step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
