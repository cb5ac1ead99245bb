"""A model's size, from its configuration alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from bench.models.anatomy import layers_name, matrix_flops
from bench.models.loading.networks import skeleton_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True)
class Shape:
    """A model's dimensions, parameter counts and FLOPs."""

    parameters: int
    model_flops: float
    """The FLOPs of one token's forward pass through the whole model."""
    layer_flops: float
    context: int | None
    layers: int
    layer_parameters: int
    width: int
    mlp_width: int

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Shape:
        net, text = skeleton_of(config), config.get_text_config()
        flops, first = matrix_flops(net), f"{layers_name(net)}.0"
        weights = list(net.get_submodule(first).parameters())
        return cls(
            parameters=sum(weight.numel() for weight in net.parameters()),
            model_flops=sum(flops.values()),
            layer_flops=sum(value for name, value in flops.items() if name.startswith(f"{first}.")),
            context=getattr(text, "max_position_embeddings", None),
            layers=text.num_hidden_layers,
            layer_parameters=sum(weight.numel() for weight in weights),
            width=text.hidden_size,
            mlp_width=max(max(weight.shape) for weight in weights),
        )
