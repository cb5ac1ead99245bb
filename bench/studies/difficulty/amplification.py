"""Measure how a small error in one layer's weights grows on its way through the later layers."""

from collections.abc import Callable, Sequence

import torch
from pydantic import BaseModel
from torch import Tensor

from bench.common.hashing import derive_seed
from bench.models.anatomy import EMBED, Part
from bench.models.batch import Batch
from bench.models.forward import Network
from bench.models.weights import copy_with_weights


class Amplification(BaseModel):
    """How much noise in one layer's weights changes the outputs of that layer and of the later ones."""

    layer: int
    change: list[float]
    """The Frobenius norm of the change in the output of this layer, and of each later one."""
    relative: list[float]
    """Each of those norms, divided by the norm of the unchanged output."""


@torch.no_grad()
def amplification(
    network: Network, batch: Batch, layers: Sequence[int], noise: float, seed: int, advance: Callable[[int, int], None]
) -> list[Amplification]:
    """Add N(0, noise^2) to the weights of each of `layers` in turn, and measure the change in the later outputs."""
    net, anatomy = network.net, network.anatomy
    names = [f"{anatomy.layers_name}.{layer}" for layer in range(anatomy.num_layers)]
    _, clean = network.tap(Part(EMBED, len(names) - 1), batch, None, names)

    def disturbed(name: str) -> Tensor:
        weight, generator = net.get_parameter(name), torch.Generator().manual_seed(derive_seed(seed, "error", name))
        return (weight + noise * torch.randn(weight.shape, generator=generator).to(weight.device)).to(weight.dtype)

    found = []
    for done, layer in enumerate(layers):
        advance(done, len(layers))
        noisy = Network(
            copy_with_weights(net, {name: disturbed(name) for name in anatomy.layer_weights([layer])}), anatomy
        )
        _, seen = noisy.tap(Part(layer, len(names) - 1), batch, clean[names[layer]][0], names[layer:])
        change = [(seen[name][1].float() - clean[name][1].float()).norm().item() for name in names[layer:]]
        relative = [norm / clean[name][1].float().norm().item() for norm, name in zip(change, seen, strict=True)]
        found.append(Amplification(layer=layer, change=change, relative=relative))
    return found
