"""Counts the FLOPs of a forward or backward pass through part of a model: matrix products and attention, unpadded."""

from collections.abc import Collection, Mapping
from functools import lru_cache

from bench.models.anatomy import Anatomy, Part
from bench.models.batch import Batch

_NO_ATTENTION = ("linear_attention", "conv", "moe", "mlp")
"""The layer types that have no quadratic attention."""


def forward_flops(anatomy: Anatomy, part: Part, batch: Batch) -> float:
    products = sum(flops for _, _, flops in _matrices(anatomy, part)) * batch.tokens
    return products + _attention(anatomy, part, batch)


def backward_flops(
    anatomy: Anatomy,
    part: Part,
    batch: Batch,
    trained: Collection[str],
    to_inputs: bool,
    adapters: Mapping[str, float] = {},
) -> float:
    """Return the FLOPs of a backward pass through `part`, down to the lowest block that needs a gradient.

    A frozen matrix costs as much as in the forward pass, and one in `trained` twice as much. With `to_inputs`, the pass
    goes through all of `part`. `adapters` gives the forward FLOPs per token of each matrix's low-rank adapter, whose
    forward and backward passes are both counted here.
    """
    lowest = part.first
    if not to_inputs:
        blocks = (block for name, block, _ in _matrices(anatomy, part) if name in trained or name in adapters)
        lowest = min(blocks, default=part.last)
    passed = Part(lowest, part.last, part.module)
    each = (
        flops * (1 + (name in trained)) + 3 * adapters.get(name, 0) for name, _, flops in _matrices(anatomy, passed)
    )
    return sum(each) * batch.tokens + 2 * _attention(anatomy, passed, batch)


@lru_cache(maxsize=512)
def _matrices(anatomy: Anatomy, part: Part) -> list[tuple[str, int, float]]:
    return [(name, anatomy.block(name), anatomy.matrix_flops.get(name, 0.0)) for name in anatomy.weights(part)]


def _attention(anatomy: Anatomy, part: Part, batch: Batch) -> float:
    if part.module and anatomy.cuttable.get(part.module):
        return 0.0
    pairs = sum(len(query) * (len(query) + 1) // 2 for query in batch.queries)
    return 4.0 * pairs * sum(_attention_widths(anatomy)[max(part.first, 0) : part.last + 1])


@lru_cache(maxsize=8)
def _attention_widths(anatomy: Anatomy) -> list[int]:
    kinds = getattr(anatomy.config, "layer_types", None) or ["full_attention"] * anatomy.num_layers
    widths = []
    for kind, config in zip(kinds, anatomy.config.per_layer_config, strict=False):
        heads, size = getattr(config, "num_attention_heads", None), getattr(config, "head_dim", None)
        widths.append(0 if kind in _NO_ATTENTION or not heads else heads * size if size else anatomy.hidden_size)
    return widths
