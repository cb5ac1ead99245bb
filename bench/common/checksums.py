"""Checksums of tensors, computed on the device that holds them."""

import hashlib
from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor
from xxhash import xxh3_128

LANES, ROW = 2, 2**16
"""Each row of 16-bit words gets this many weighted sums. With 31-bit factors, a row's sum fits in 63 bits."""
WORDS_AT_ONCE = 2**23
"""How many words are multiplied at a time. Their products take 128 MB."""


def checksums(tensors: Iterable[Tensor]) -> list[str]:
    """Return a checksum of each tensor's dtype, shape and bits. An accelerator is waited for once, however many.

    Host memory is hashed in place, by xxHash. An accelerator reduces each 128 kB to 16 bytes, which the host hashes. So
    only checksums from the same kind of device can be compared.
    """
    hashers, pending = [], []
    for tensor in tensors:
        hashers.append(hasher := xxh3_128(f"{tensor.dtype} {tuple(tensor.shape)}".encode()))
        if not tensor.numel():
            continue
        flat = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))
        if flat.is_cpu:
            hasher.update(flat.view(torch.uint8).numpy().data)
        else:
            pending.append((hasher, weighted_sums(flat)))
    if pending:
        fetched = torch.cat([sums for _, sums in pending]).cpu().split([len(sums) for _, sums in pending])
        for (hasher, _), sums in zip(pending, fetched, strict=True):
            hasher.update(sums.numpy().data)
    return [hasher.hexdigest() for hasher in hashers]


def weighted_sums(flat: Tensor) -> Tensor:
    """Return `[rows, LANES]` exact sums of a vector's words, each times a fixed pseudo-random factor for its place.

    A change to one word always changes its row's sums. Any other change to a row, such as a swap, leaves them as they
    were for one choice of factors in 2^62.
    """
    words, factors = flat.view(torch.int16 if flat.itemsize > 1 else torch.uint8), _factors(flat.device)
    whole = len(words) - len(words) % ROW
    blocks = [block.view(-1, 1, ROW) for block in words[:whole].split(WORDS_AT_ONCE) if len(block)]
    if whole < len(words):
        blocks.append(words[whole:].view(1, 1, -1))
    return torch.cat([(block * factors[:, : block.shape[-1]]).sum(-1) for block in blocks])


@cache
def _factors(device: torch.device) -> Tensor:
    drawn = bytearray(hashlib.shake_128(b"checksum").digest(4 * LANES * ROW))
    factors = torch.frombuffer(drawn, dtype=torch.uint32).long() % (2**31 - 1) + 1
    return factors.view(LANES, ROW).to(device)
