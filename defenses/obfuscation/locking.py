"""Locking a layer: its weights are permuted so that it maps x P to f(x) P, and runs wholly on the GPU."""

import torch

from bench import Boundary, Offloaded, Permute, Victim, find_projection, matrices


def locked(victim: Victim, layer: int, key: Permute) -> dict[str, Offloaded]:
    """Permute a layer's weights with the key, on each side that reads or writes the residual stream."""
    anatomy, products, found = victim.anatomy, matrices(victim), {}
    writers = [find_projection(anatomy, layer, role).module for role in ("o", "down")]
    for name in anatomy.layer_weights([layer]):
        module = name.rpartition(".")[0]
        is_norm = module.rpartition(".")[0] == f"{anatomy.layers_name}.{layer}" and f"{module}.weight" not in products
        if name in products and module in writers:
            found[name] = Offloaded(products[name], outputs=[key], transfers=())
        elif name in products and products[name].shape[1] == anatomy.hidden_size:
            found[name] = Offloaded(products[name], inputs=[key], transfers=())
        elif (is_norm or module in writers) and anatomy.shapes[name] == (anatomy.hidden_size,):
            found[name] = Offloaded(victim.weights[name], inputs=[key], transfers=())
    return found


def authorising(
    victim: Victim, layer: int, key: Permute | None, boundary: Boundary, generator: torch.Generator
) -> dict[str, Offloaded]:
    """Disguise the MLP's last matrix, through which the enclave applies the next layer's permutation.

    `key` is this layer's own. The activation enters and leaves the enclave padded and permuted. Then the product and
    the residual enter, and their sum leaves.
    """
    name = find_projection(victim.anatomy, layer, "down").weight
    matrix = matrices(victim)[name]
    width, units = matrix.shape
    inputs, transfers = [Permute.drawn(units, generator)], (units, units, width, width, width)
    return {
        name: Offloaded(matrix, inputs=inputs, outputs=[key] if key else [], boundary=boundary, transfers=transfers)
    }
