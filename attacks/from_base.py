"""Starting a replica from the public base model."""

from collections.abc import Iterable

from bench import Replica, Target


def fill_from_base(target: Target, replica: Replica, names: Iterable[str]) -> None:
    """Give these secured weights the base model's values, as estimates. Their public elements stay the victim's."""
    assert target.base is not None
    for name in names:
        start = target.base[name]
        if name in target.masks:
            start = start.to(replica.device).where(target.masks[name].to(replica.device), target.public[name])
        replica.load({name: start})


def filled_from_base(target: Target) -> Replica:
    """Return a replica with the victim's public weights, and the base model's in place of the secured ones."""
    replica = target.replica()
    fill_from_base(target, replica, target.secured)
    return replica
