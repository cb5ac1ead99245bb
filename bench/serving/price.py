"""What a deployment asks of the vendor's trusted hardware."""

from __future__ import annotations

import json

import torch

from bench.api.disguises import Offloaded
from bench.models.anatomy import EMBED, Part
from bench.serving.enclave_contents import enclosed_parts, held_bytes
from bench.serving.served import ServedModel


def price_of(served: ServedModel, checkpoint_dtype: torch.dtype) -> dict[str, float | None]:
    """Weights are held as an export stores them. States and pads have the checkpoint's dtype, or a narrower run's."""
    itemsize = min(checkpoint_dtype.itemsize, served.plain.dtype.itemsize)
    held = held_bytes(served, checkpoint_dtype) + _pad_entries(served) * itemsize + _table_bytes(served)
    anatomy, products = served.anatomy, [own for own in served.offloaded.values() if own.transfers]
    parts, total = enclosed_parts(served), sum(served.anatomy.matrix_flops.values())
    inside = sum(anatomy.matrix_flops.get(name, 0) for part in parts for name in anatomy.weights(part))
    fresh = (own for own in products if own.boundary == "padded" and not own.pad_rank)
    widths = [width for own in products for width in own.transfers] + [w for p in parts for w in _widths(served, p)]
    return {
        "secured_parameters": served.secured_parameters,
        "secured_megabytes": held / 1e6,
        "secured_flops_share": (inside + sum(map(_flops, products))) / total,
        "precompute_flops_share": sum(2 * own.public.numel() for own in fresh) / total,
        "crossings": len(widths),
        "traffic_bytes": sum(widths) * itemsize,
    }


def _pad_entries(served: ServedModel) -> int:
    """Stored pads come with their products."""
    padded = (own for own in served.offloaded.values() if own.boundary == "padded")
    return sum((own.pad_rank or 0) * sum(own.public.shape) for own in padded)


def _table_bytes(served: ServedModel) -> int:
    """The lists and mappings among a transform's parameters, such as a secret bias for each token, as JSON."""
    transform = served.deployment.transform
    values = transform.model_dump(mode="json").values() if transform else ()
    return sum(len(json.dumps(value)) for value in values if isinstance(value, list | dict))


def _flops(own: Offloaded) -> float:
    """The keys' arithmetic, and adding and removing the pad."""
    rows, inputs = own.shape
    keys = sum(keyed.flops(inputs if side == "inputs" else rows) for side, keyed in own.keyed)
    return keys + (sum(own.public.shape) * (2 * (own.pad_rank or 0) + 1) if own.boundary == "padded" else 0)


def _widths(served: ServedModel, part: Part) -> tuple[int, int]:
    """Of what enters and what leaves. A token counts as one value."""
    anatomy = served.anatomy
    if len(shape := anatomy.shapes.get(f"{part.module}.weight", ())) == 2:
        return shape[0], shape[1]
    leaves = anatomy.config.vocab_size if part.last == anatomy.num_layers else anatomy.hidden_size
    return 1 if part.first == EMBED else anatomy.hidden_size, leaves
