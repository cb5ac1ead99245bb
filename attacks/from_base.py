"""Starting a replica from the public base model."""

from bench import Replica, Target


def filled_from_base(target: Target) -> Replica:
    """Return a replica with the victim's public weights, and the base model's in place of the secured ones."""
    assert target.base is not None
    replica = target.replica()
    for name in target.secured:
        start = target.base[name].to(replica.device).float()
        if name in target.masks:
            start = start.where(target.masks[name].to(replica.device), target.public[name])
        replica.load({name: start})
    return replica
