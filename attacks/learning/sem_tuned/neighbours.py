"""Starting a secured layer from a public one beside it."""

from contextlib import suppress
from functools import cache

import torch

from bench import NotApplicable, Replica, Role, Target, find_projection

OUTPUTS: tuple[Role, ...] = ("o", "down")
AFTER_BRANCHES = (
    ("post_attention_layernorm", "post_feedforward_layernorm"),
    ("post_self_attn_layernorm", "post_mlp_layernorm"),
)


def borrow_from_neighbours(target: Target, replica: Replica, names: list[str]) -> dict[str, float]:
    """Fill each of these secured weights from the nearest layer in which it is public.

    Deep layers read nearly the same states as their neighbours, and have weights of like size. Returns each filled
    weight's size in units of a random matrix's elements, at least 1.
    """
    anatomy, sizes = target.anatomy, {}
    for name in names:
        own = anatomy.block(name)
        prefix = f"{anatomy.layers_name}.{own}."
        if not name.startswith(prefix) or name in target.released:
            continue
        nearest_first = sorted(range(anatomy.num_layers), key=lambda layer: abs(layer - own))
        twins = (f"{anatomy.layers_name}.{layer}.{name.removeprefix(prefix)}" for layer in nearest_first)
        public = (twin for twin in twins if twin not in target.secured)
        if twin := next((twin for twin in public if anatomy.shapes.get(twin) == anatomy.shapes[name]), None):
            start = replica.copy_of([twin])[twin]
            sizes[name] = max((start.square().mean().item() * anatomy.hidden_size) ** 0.5, 1.0)
            if name in target.masks:
                start = start.where(target.masks[name].to(replica.device), replica.copy_of([name])[name])
            replica.load({name: start})
    return sizes


def borrow_as_identity(target: Target, replica: Replica, layers: range, norms: bool = True) -> None:
    """Copy a nearby public layer into each of these, with its outputs zeroed so that it passes its input through.

    `norms` is false where the input itself goes through a layer's norms, which must then stay as they are.
    """
    anatomy = target.anatomy
    secured = set(target.secured)
    others = sorted(set(range(anatomy.num_layers)) - set(layers), key=lambda other: abs(other - layers[0]))
    public = [other for other in others if secured.isdisjoint(anatomy.layer_weights([other]))]
    for place, layer in enumerate(layers):
        own, silent = f"{anatomy.layers_name}.{layer}.", _output_weights(target, layer)
        donors = public[place % max(len(public), 1) :] + public
        fresh = cache(target.replica)  # It draws on the device, and only the weights that are read.
        for name in anatomy.layer_weights([layer]):
            twins = (f"{anatomy.layers_name}.{donor}.{name.removeprefix(own)}" for donor in donors)
            twin = next((twin for twin in twins if anatomy.shapes.get(twin) == anatomy.shapes[name]), None)
            if name in silent:
                replica.load({name: torch.full(anatomy.shapes[name], silent[name], device=replica.device)})
            elif not norms and name in anatomy.neutral:
                continue
            elif twin:
                replica.load({name: replica.copy_of([twin])[twin]})
            elif len(anatomy.shapes[name]) > 1:
                drawn = fresh().copy_of([name])[name]
                replica.load({name: drawn / (drawn.std().clamp_min(1e-30) * anatomy.hidden_size**0.5)})


def _output_weights(target: Target, layer: int) -> dict[str, float]:
    """The weights through which a layer's branches write, each with the value at which it writes nothing."""
    anatomy = target.anatomy
    names = anatomy.layer_weights([layer])
    for norms in AFTER_BRANCHES:  # These weights would blow any small output up.
        found = [name for name in names if name.split(".")[-2] in norms and name.endswith(".weight")]
        if len(found) == len(norms):
            return {name: anatomy.neutral[name] - 1 for name in found}
    modules = []
    for role in OUTPUTS:
        with suppress(NotApplicable):
            modules.append(find_projection(anatomy, layer, role).module)
    return {name: 0.0 for name in names if name.rpartition(".")[0] in modules or ".down_proj" in name}
