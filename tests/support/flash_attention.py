"""A CPU kernel for PyTorch's variable-length FlashAttention operator, which is built only for GPUs.

It follows FlashAttention's documentation, and refuses what the real kernel refuses. Each query is computed alone.
"""

from itertools import pairwise

import torch

CALLS = []
"""The offsets of each forward call."""


def _attention(query, key, value, offsets, scale, left):
    outputs, group = [], query.shape[1] // key.shape[1]
    for start, stop in pairwise(offsets.tolist()):
        q, k, v = (tensor[start:stop].transpose(0, 1).float() for tensor in (query, key, value))
        k, v = (tensor.repeat_interleave(group, 0) for tensor in (k, v))
        distance = torch.arange(stop - start)[:, None] - torch.arange(stop - start)
        hidden = (distance < 0) | (distance > (stop if left is None else left))
        weights = (q @ k.mT * scale).masked_fill(hidden, -torch.inf).softmax(-1)
        outputs.append((q, k, v, weights))
    return outputs


def _forward(query, key, value, offsets, _, longest, __, dropout, causal, ___, *, scale=None, **window):
    if query.dtype.itemsize != 2 or {key.dtype, value.dtype} != {query.dtype}:
        raise RuntimeError("FlashAttention only supports fp16 and bf16 data types.")
    if query.shape[-1] % 8 or query.shape[-1] > 256 or value.shape != key.shape or offsets.dtype != torch.int32:
        raise RuntimeError("FlashAttention doesn't support these shapes or offsets.")
    assert (query.ndim, int(offsets[-1]), causal, dropout) == (3, len(query), True, 0)
    assert longest >= offsets.diff().max()
    CALLS.append(offsets.tolist())
    with torch.autocast("cpu", enabled=False):
        found = _attention(query, key, value, offsets, scale or query.shape[-1] ** -0.5, window.get("window_size_left"))
        output = torch.cat([weights @ v for _, _, v, weights in found], 1).transpose(0, 1).to(query.dtype).contiguous()
    seed, unused = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return output, torch.zeros(query.shape[1], len(query)), seed, unused, query.new_empty(0)


def _backward(gradient, query, key, value, _, __, offsets, *___, scale=None, window_size_left=None, **____):
    scale, each = scale or query.shape[-1] ** -0.5, []
    with torch.autocast("cpu", enabled=False):
        found = _attention(query, key, value, offsets, scale, window_size_left)
        upstream = gradient.float().transpose(0, 1).split(offsets.diff().tolist(), 1)
        for (q, k, v, weights), given in zip(found, upstream, strict=True):
            of_weights = given @ v.mT
            of_scores = scale * weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
            each.append((of_scores @ k, of_scores.mT @ q, weights.mT @ given))
    return tuple(
        torch.cat(pieces, 1).unflatten(0, (like.shape[1], -1)).sum(1).transpose(0, 1).to(like.dtype).contiguous()
        for pieces, like in zip(zip(*each, strict=True), (query, key, value), strict=True)
    )


def register(library):
    library.impl("_flash_attention_forward", _forward, "CPU")
    library.impl("_flash_attention_backward", _backward, "CPU")
