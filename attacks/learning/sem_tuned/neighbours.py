"""Starting a deep secured layer from a public one beside it."""

from bench import Replica, Target


def borrow_from_neighbours(target: Target, replica: Replica, names: list[str]) -> dict[str, float]:
    """Fill each of these secured weights from the nearest layer in which it is public.

    Deep layers read nearly the same states as their neighbours, and have weights of like size. Returns each filled
    weight's size in units of a random matrix's entries, at least 1.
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
            start = replica.weights[twin].detach()
            sizes[name] = max((start.square().mean().item() * anatomy.hidden_size) ** 0.5, 1.0)
            if name in target.masks:
                start = start.where(target.masks[name].to(replica.device), replica.weights[name])
            replica.load({name: start})
    return sizes
