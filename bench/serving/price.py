"""A deployment's cost to the vendor (a record's `price`): the enclave's memory, arithmetic and traffic."""

from __future__ import annotations

import json

import torch

from bench.api.disguises import Offloaded
from bench.models.anatomy import EMBED, Part
from bench.serving.enclave_contents import enclosed_parts, held_bytes
from bench.serving.served import ServedModel


def price_of(served: ServedModel, checkpoint_dtype: torch.dtype) -> dict[str, float | None]:
    """Compute the enclave's size, its share of the FLOPs and its traffic per token, by their names in a record.

    Weights count as an export stores them. Activations and pads count in the checkpoint's dtype, or in the run's if
    that is narrower.
    """
    itemsize = min(checkpoint_dtype.itemsize, served.plain.dtype.itemsize)
    held = held_bytes(served, checkpoint_dtype) + _pad_entries(served) * itemsize + _table_bytes(served)
    anatomy, products = served.anatomy, [weight for weight in served.offloaded.values() if weight.transfers]
    parts, total = enclosed_parts(served), sum(served.anatomy.matrix_flops.values())
    inside = sum(anatomy.matrix_flops.get(name, 0) for part in parts for name in anatomy.weights(part))
    fresh = (weight for weight in products if weight.boundary == "padded" and not weight.pad_rank)
    widths = [width for weight in products for width in weight.transfers] + [
        w for p in parts for w in _widths(served, p)
    ]
    return {
        "secured_parameters": served.secured_parameters,
        "secured_megabytes": held / 1e6,
        "secured_flops_share": (inside + sum(map(_flops, products))) / total,
        "precompute_flops_share": sum(2 * weight.public.numel() for weight in fresh) / total,
        "crossings": len(widths),
        "traffic_bytes": sum(widths) * itemsize,
    }


def _pad_entries(served: ServedModel) -> int:
    """Count the values in the precomputed pads and in their products."""
    padded = (weight for weight in served.offloaded.values() if weight.boundary == "padded")
    return sum((weight.pad_rank or 0) * sum(weight.public.shape) for weight in padded)


def _table_bytes(served: ServedModel) -> int:
    """Return the JSON size of a transform's list and mapping parameters, such as a secret bias for each token."""
    transform = served.deployment.transform
    values = transform.model_dump(mode="json").values() if transform else ()
    return sum(len(json.dumps(value)) for value in values if isinstance(value, list | dict))


def _flops(weight: Offloaded) -> float:
    """Return the enclave's FLOPs per token for an offloaded weight: undoing its keys, adding and removing its pad."""
    rows, inputs = weight.shape
    keys = sum(keyed.flops(inputs if side == "inputs" else rows) for side, keyed in weight.keyed)
    return keys + (sum(weight.public.shape) * (2 * (weight.pad_rank or 0) + 1) if weight.boundary == "padded" else 0)


def _widths(served: ServedModel, part: Part) -> tuple[int, int]:
    """Return the width of a part's input and of its output. A token counts as one value."""
    anatomy = served.anatomy
    if len(shape := anatomy.shapes.get(f"{part.module}.weight", ())) == 2:
        return shape[0], shape[1]
    leaves = anatomy.config.vocab_size if part.last == anatomy.num_layers else anatomy.hidden_size
    return 1 if part.first == EMBED else anatomy.hidden_size, leaves
