"""A keyed, counter-based random generator that runs on any device and gives the same numbers on each.

It is Philox-4x64-10 (Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3", 2011). A key has 128 bits. Of the
counter's four words, three name a stream and one counts along it, so any part of any stream can be drawn by itself.
Philox is no cipher. What a customer must not predict comes from `bench.serving.cipher`.

Uniform values are the same bit for bit on every device. Others pass through a device's own `log` or `erfinv`, and
agree to float32's rounding.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bench.models.batch import upload
from bench.models.device_policy import policy_for

log = logging.getLogger(__name__)

ROUNDS = 10
MULTIPLIERS = 0xD2E7470EE14C6C93, 0xCA5A826395121157
KEY_STEPS = 0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B
VALUES_PER_COUNTER = 8
"""A counter gives four words, and each half of a word gives one value."""
HOST_CHUNK, DEVICE_CHUNK = 2**17, 2**25
"""How many values are drawn at once: few enough for a CPU's cache, and enough to keep a GPU busy."""
COMPILE_AFTER = 2**35
"""How many values a GPU draws before the rounds are compiled. Fewer would not repay the compiling."""


def uniform(key: int, streams: Tensor, count: int, start: int = 0) -> Tensor:
    """Return `[streams, count]` float32 values that are uniform strictly between 0 and 1, on the streams' device.

    `streams` is `[streams, 3]` int64. Each row of the result holds its stream's values from `start` on, and depends
    only on `key` and on that stream. `start` is a multiple of 8.
    """
    if start % VALUES_PER_COUNTER:
        raise ValueError(f"A stream can be entered at multiples of {VALUES_PER_COUNTER}, not at {start}.")
    first, counters = start // VALUES_PER_COUNTER, math.ceil(count / VALUES_PER_COUNTER)
    draw = _with_torch if policy_for(streams.device).accelerator else _with_numpy
    return draw(key % 2**128, streams, first, counters)[:, :count]


def streams_of(keys: Tensor, number: int) -> Tensor:
    """Return the `number`-th stream of each of the int64 `keys`."""
    return torch.stack([keys, torch.full_like(keys, number), torch.zeros_like(keys)], dim=1)


def to_normal(values: Tensor) -> Tensor:
    """Turn uniform values into standard normal ones, in place."""
    return values.mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))


def uniform_tensor(
    seed: int, shape: Sequence[int], bound: float, device: torch.device | str, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Return a tensor that is uniform between `-bound` and `bound`. It is drawn on `device`, a chunk at a time."""
    return _tensor(seed, shape, device, dtype, lambda values: values.sub_(0.5).mul_(2 * bound))


def normal_tensor(
    seed: int, shape: Sequence[int], deviation: float, device: torch.device | str, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Return a tensor that is normal with mean 0. It is drawn on `device`, a chunk at a time."""
    return _tensor(seed, shape, device, dtype, lambda values: to_normal(values).mul_(deviation))


def _tensor(
    seed: int,
    shape: Sequence[int],
    device: torch.device | str,
    dtype: torch.dtype,
    from_uniform: Callable[[Tensor], Tensor],
) -> Tensor:
    result = torch.empty(tuple(shape), device=device, dtype=dtype)
    if result.is_meta:
        return result
    flat, stream = result.view(-1), torch.zeros(1, 3, dtype=torch.int64, device=device)
    size = DEVICE_CHUNK if policy_for(device).accelerator else HOST_CHUNK
    for start in range(0, len(flat), size):
        chunk = flat[start : start + size]
        chunk.copy_(from_uniform(uniform(seed, stream, len(chunk), start)[0]))
    return result


def _with_numpy(key: int, streams: Tensor, first: int, counters: int) -> Tensor:
    """Draw on the host with numpy's Philox, which is many times as quick there as torch's integer operators."""
    values = np.empty((len(streams), counters * VALUES_PER_COUNTER), np.float32)
    philox = np.random.Philox(key=key)
    state = philox.state
    counter = state["state"]["counter"]
    counter[0] = first
    for row, stream in zip(values, streams.contiguous().numpy().view(np.uint64), strict=True):
        counter[1:] = stream
        philox.state = state
        halves = philox.random_raw(4 * counters).view(np.uint32)
        halves >>= 8
        halves |= 1
        np.multiply(halves.view(np.int32), np.float32(2**-24), out=row, dtype=np.float32, casting="unsafe")
    return torch.from_numpy(values)


def _with_torch(key: int, streams: Tensor, first: int, counters: int) -> Tensor:
    words = [key % 2**64, key >> 64]
    schedule = [[_signed(word + n * step) for word, step in zip(words, KEY_STEPS, strict=True)] for n in range(ROUNDS)]
    keys = upload(torch.tensor(schedule), streams.device)
    # numpy adds one to the counter before it draws.
    counts = torch.arange(first + 1, first + 1 + counters, device=streams.device)
    rows = max(DEVICE_CHUNK // max(counters * VALUES_PER_COUNTER, 1), 1)
    chunks = [_kernel(keys, chunk, counts) for chunk in streams.split(rows)]
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks)


def philox(keys: Tensor, streams: Tensor, counts: Tensor) -> list[Tensor]:
    """Return the four `[streams, counts]` words of each counter. `keys` holds the two words of each round's key."""
    a, b, c, d = counts[None], streams[:, 0:1], streams[:, 1:2], streams[:, 2:3]
    for key in keys.unbind():
        (high_a, low_a), (high_c, low_c) = _multiply(a, MULTIPLIERS[0]), _multiply(c, MULTIPLIERS[1])
        a, b, c, d = high_c ^ b ^ key[0], low_c, high_a ^ d ^ key[1], low_a
    return [a, b, c, d]


def _multiply(word: Tensor, by: int) -> tuple[Tensor, Tensor]:
    """Return the high and the low word of an unsigned product. torch has only signed words, whose products wrap."""
    low, high, (by_high, by_low) = _low_bits(word), _high_half(word), divmod(by, 2**32)
    middle = _high_half(low * by_low).add(high, alpha=by_low)
    carry = _high_half(_low_bits(middle).add(low, alpha=by_high))
    return carry.add(high, alpha=by_high) + _high_half(middle), word * _signed(by)


def _low_bits(word: Tensor, bits: int = 32) -> Tensor:
    return word & torch.tensor(2**bits - 1)


def _high_half(word: Tensor) -> Tensor:
    return _low_bits(word >> 32)


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


def _values(keys: Tensor, streams: Tensor, counts: Tensor) -> Tensor:
    """Turn the top 23 bits of each half of a word into an odd multiple of 2 ** -24, which float32 holds exactly."""
    tops = [_low_bits(word >> shift, 23) for word in philox(keys, streams, counts) for shift in (9, 41)]
    return torch.stack([(top.float() + 0.5) * 2**-23 for top in tops], dim=-1).flatten(1)


class _Kernel:
    """Runs `_values`, and on CUDA fuses its hundreds of operators once enough has been drawn. The bits are the same."""

    def __init__(self) -> None:
        self._drawn, self._may_fuse = 0, True
        self._checked: set[tuple[bool, bool]] = set()

    def __call__(self, keys: Tensor, streams: Tensor, counts: Tensor) -> Tensor:
        # However little is drawn, launching the operators takes about as long as this many values do.
        self._drawn += max(len(streams) * len(counts) * VALUES_PER_COUNTER, 2**23)
        fuses = self._may_fuse and self._drawn >= COMPILE_AFTER and streams.is_cuda
        return (self.fused if fuses else _values)(keys, streams, counts)

    @cached_property
    def _compiled(self) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        return torch.compile(_values, dynamic=True)

    def fused(self, keys: Tensor, streams: Tensor, counts: Tensor) -> Tensor:
        """Run the compiled rounds, or give them up for good if they don't compile or give other bits."""
        version = (len(streams) == 1, len(counts) == 1)  # A dimension of 1 gets a kernel of its own.
        try:
            with torch.no_grad(), torch.autocast("cuda", enabled=False):  # Each other mode would be compiled anew.
                values = self._compiled(keys, streams, counts)
            # A compiler may assume that signed products never wrap, as C++ compilers do.
            if version in self._checked or torch.equal(values, _values(keys, streams, counts)):
                self._checked.add(version)
                return values
            reason = "the compiled generator gives other numbers"
        except torch._dynamo.exc.TorchDynamoException as error:
            reason = f"compiling the generator failed: {error}"
        log.warning("Random numbers are drawn more slowly, since %s.", reason)
        self._may_fuse = False
        return _values(keys, streams, counts)


_kernel = _Kernel()
