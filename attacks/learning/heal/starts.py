"""Where training starts, for the weights of which no closed form tells anything."""

from contextlib import suppress
from itertools import groupby

import torch

from bench import Batch, NotApplicable, Part, Query, Replica, Target, find_projection, upright

from ...from_base import fill_from_base
from ...status import still_random
from ...undoing.mask_strip import MaskStrip
from ..sem_tuned.neighbours import OUTPUTS, borrow_as_identity, borrow_from_neighbours


def start_unknown_weights(target: Target, replica: Replica) -> list[str]:
    """Give each random weight a better start, and each blank layer weights that gradients can pass through.

    A layer starts as a copy of a public one with its output matrices at zero, so that it does no harm at first.
    Returns the names of the weights that are close to the victim's own, being the base's or read from a release.
    """
    if target.base is not None:
        fill_from_base(target, replica, still_random(target, replica))
    _unmask(target, replica)
    anatomy, shown = target.anatomy, target.offloaded if target.base is None else target.anatomy.shapes
    near = [name for name in shown if replica.status[name] == "estimate"]
    for empty, run in groupby(range(anatomy.num_layers), lambda layer: _is_empty(target, replica, layer)):
        if empty:
            first, *others = run
            layers = range(first, first + len(others) + 1)
            borrow_as_identity(target, replica, layers, norms=not _norms_the_stream(replica, layers))
    inside = set(anatomy.layer_weights(range(anatomy.num_layers)))
    scattered = [name for name in still_random(target, replica) if name in inside]
    borrow_from_neighbours(target, replica, [name for name in scattered if name not in target.masks])
    for name in (name for name in scattered if len(anatomy.shapes[name]) == 2):
        _silence(target, replica, name)
    return near


def _unmask(target: Target, replica: Replica) -> None:
    """With no base, start each matrix that is only masked from its release, less what stands out as the mask."""
    for name in still_random(target, replica):
        found = target.offloaded.get(name)
        if found and found.mask and not found.outputs and MaskStrip().handles(found):
            stripped = MaskStrip().undo(found, torch.zeros_like(found.public, dtype=torch.float32), target.meter)
            replica.load({name: upright(target.anatomy, name, stripped)})


def _is_empty(target: Target, replica: Replica, layer: int) -> bool:
    """Whether nothing is known of any of the layer's weights: they are random, or were blanked for a table."""
    names = target.anatomy.layer_weights([layer])
    if any(name in target.masks or replica.status[name] == "exact" for name in names):
        return False
    known = (name for name in names if len(target.anatomy.shapes[name]) > 1 and replica.status[name] != "random")
    return not any(replica.copy_of([name])[name].any() for name in known)


@torch.no_grad()
def _norms_the_stream(replica: Replica, layers: range) -> bool:
    """Whether blank layers normalise what passes through them, so that a table relies on their norms as they are."""
    if replica.status[replica.anatomy.layer_weights(layers)[0]] == "random":
        return False
    state = torch.arange(replica.anatomy.hidden_size, dtype=torch.float32, device=replica.device)
    once, twice = replica.run(Part(layers[0], layers[0]), Batch([Query((0,))] * 2), torch.stack([state, 2 * state]))
    return not torch.allclose(2 * once, twice, rtol=1e-3, atol=1e-3)


def _silence(target: Target, replica: Replica, name: str) -> None:
    """Zero the secured elements of an output matrix, and of any other matrix where their rows have public ones too."""
    anatomy, outputs = target.anatomy, []
    for role in OUTPUTS:
        with suppress(NotApplicable):
            outputs.append(find_projection(anatomy, anatomy.block(name), role).weight)
    if name in target.masks:
        secured = upright(anatomy, name, target.masks[name].to(replica.device))
        # A unit whose inputs and outputs were all zero would get no gradient.
        zeroed = secured if name in outputs else secured & ~secured.all(1, keepdim=True)
        replica.load({name: replica.copy_of([name])[name].masked_fill_(upright(anatomy, name, zeroed), 0)})
    elif name in outputs:
        replica.load({name: torch.zeros(anatomy.shapes[name], device=replica.device)})
