"""A model's size, from its configuration alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn

from bench.models.anatomy import layers_name, matrix_flops
from bench.models.loading.networks import skeleton_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True)
class Shape:
    parameters: int
    model_flops: float
    """Of one token's forward pass."""
    layer_flops: float
    context: int | None
    layers: int
    layer_parameters: int
    width: int
    mlp_width: int
    linear_parameters: int
    """Of one layer's plain linear modules, which a replica can share with a 16-bit victim."""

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
            linear_parameters=sum(m.weight.numel() for m in net.get_submodule(first).modules() if type(m) is nn.Linear),
        )

    @property
    def head_flops(self) -> float:
        return self.model_flops - self.layers * self.layer_flops
