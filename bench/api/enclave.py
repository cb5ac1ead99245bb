"""Serving offloaded products: the GPU multiplies by a disguised matrix, and the enclave undoes the keys."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from bench.api.deployment import Deployment, Replacement
from bench.api.disguises import KINDS, Boundary, Keyed, Offloaded
from bench.common.errors import NotApplicable
from bench.models.anatomy import Anatomy
from bench.models.cpu.matmul import linear
from bench.models.shards import whole
from bench.models.weights import ByName

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from bench.api.victim import Victim

ROUNDING = 1e-3
"""A product whose relative error is under this, or under two roundings of its dtype, is the victim's."""


class Hint(NamedTuple):
    """What the customer knows of a step or a mask."""

    kind: str
    size: int
    """A mask's rank or entries, a group's size, or the number of decoys, factors or places."""
    key: int
    """Steps that share their keys have the same number."""


@dataclass(frozen=True, eq=False)
class Disguised:
    """The customer's view of an offloaded weight."""

    public: Tensor
    """With a row for each output."""
    mask: Hint | None
    inputs: tuple[Hint, ...]
    outputs: tuple[Hint, ...]
    boundary: Boundary
    projections: tuple[Tensor, ...] = ()
    """The rows of each projection that was disguised apart from the others, with an equal share of the mask's rank."""


def disguised(offloaded: Mapping[str, Offloaded]) -> dict[str, Disguised]:
    numbers: dict[int, int] = {}

    def hint(keyed: Keyed) -> Hint:
        return Hint(keyed.kind, keyed.size, numbers.setdefault(id(keyed), len(numbers)))

    return {
        name: Disguised(
            own.public,
            hint(own.mask) if own.mask else None,
            tuple(map(hint, own.inputs)),
            tuple(map(hint, own.outputs)),
            own.boundary,
            own.projections,
        )
        for name, own in offloaded.items()
    }


def upright(anatomy: Anatomy, name: str, stored: Tensor) -> Tensor:
    """A weight with a row for each output, which GPT-2 doesn't store so. It turns an upright one back too."""
    transposed = stored.ndim == 2 and anatomy.module_types[name.rpartition(".")[0]] == "Conv1D"
    return stored.T if transposed else stored


def is_product(anatomy: Anatomy, name: str) -> bool:
    """Whether it is the matrix of a linear module inside a layer."""
    module = name.removesuffix(".weight")
    inside = 0 <= anatomy.block(name) < anatomy.num_layers
    return inside and len(anatomy.shapes[name]) == 2 and anatomy.cuttable.get(module, False)


def matrices(victim: Victim) -> Mapping[str, Tensor]:
    """Every matrix of the decoder layers by its name, upright. A fused one is one matrix."""
    anatomy = victim.anatomy
    if anatomy.experts:
        raise NotApplicable("the matrices of experts can't be offloaded")
    names = [name for name in anatomy.shapes if is_product(anatomy, name)]
    return ByName(dict.fromkeys(names), lambda name: upright(anatomy, name, victim.weights[name]))


class OffloadedProduct(nn.Module):
    """The GPU's product is in the served dtype, and the enclave's work in float32. Pads cancel, and are left out."""

    def __init__(self, steps: list[list[str]], matrix: Tensor, bias: Tensor | None = None, **keys: Tensor) -> None:
        """`steps` has the side and the kind of each. A key's name starts with its step's number."""
        super().__init__()
        self._steps = steps
        for name, tensor in {"matrix": matrix, "bias": bias, **keys}.items():
            self.register_buffer(name, tensor)

    def forward(self, x: Tensor) -> Tensor:
        held = dict(self.named_buffers(remove_duplicate=False))
        sides = _by_side(self._steps, held)
        fed = x.float()
        for step in sides["inputs"]:
            fed = step.feed(fed)
        product = linear(fed.to(held["matrix"].dtype), held["matrix"]).float()
        for step in reversed(sides["outputs"]):
            product = step.undo(product)
        for mask in sides["mask"]:
            product = mask.subtracted(product, x.float())
        return (product + held.get("bias", 0)).to(x.dtype)


def named_keys(own: Offloaded) -> dict[str, Tensor]:
    """Each key's name starts with the number of its step in `steps_of`."""
    return {f"{n}_{name}": key for n, (_, keyed) in enumerate(own.keyed) for name, key in keyed.keys.items()}


def steps_of(own: Offloaded) -> list[list[str]]:
    """The side and the kind of each step, and of the mask."""
    return [[side, keyed.kind] for side, keyed in own.keyed]


def _by_side(steps: list[list[str]], named: Mapping[str, Tensor]) -> dict[str, list[Any]]:
    """The steps and the mask, built again from `steps_of` and `named_keys`."""
    sides: dict[str, list[Any]] = {"inputs": [], "outputs": [], "mask": []}
    for number, (side, kind) in enumerate(steps):
        keys = {name.partition("_")[2]: key for name, key in named.items() if name.startswith(f"{number}_")}
        sides[side].append(KINDS[kind](**keys))
    return sides


def undisguised(public: Tensor, steps: list[list[str]], keys: Mapping[str, Tensor]) -> Tensor:
    """The weight that a release and its keys stand for."""
    sides, weight = _by_side(steps, keys), public.float()
    for step in reversed(sides["outputs"]):
        weight = step.undo(weight.movedim(0, -1)).movedim(-1, 0)
    for step in reversed(sides["inputs"]):
        weight = step.undo(weight)
    for mask in sides["mask"]:
        weight = weight - mask.added_to(torch.zeros_like(weight))
    return weight.to(public.dtype).contiguous()


def lowered(deployment: Deployment, net: PreTrainedModel, anatomy: Anatomy) -> Deployment:
    """The deployment with each offloaded weight secured, and served or released in its disguise."""
    secured, replaced, released = dict.fromkeys(deployment.secured), dict(deployment.replaced), {}
    for name, own in deployment.offloaded.items():
        if (
            name not in anatomy.shapes
            or upright(anatomy, name, torch.empty(own.shape, device="meta")).shape != anatomy.shapes[name]
        ):
            raise ValueError(
                f"{name} is no weight of that shape. Take the names and matrices from bench.matrices(victim)."
            )
        if not own.keyed:
            raise ValueError(f"{name} is offloaded with no key, so it is public. Give it a mask or a step.")
        if not (anatomy.tied and name == anatomy.head_matrix):  # The embeddings show a tied head anyway.
            secured[name] = None
        if is_product(anatomy, name):
            module = name.removesuffix(".weight")
            replaced[module] = _replacement(own, _bias(deployment, net, anatomy, f"{module}.bias"))
        elif own.transfers:
            raise ValueError(f"{name} is no linear map inside a layer. It can be disguised only with transfers=().")
        else:
            released[name] = own.public
    if not deployment.offloaded:
        return deployment
    return replace(deployment, secured=list(secured), replaced=replaced, released={**deployment.released, **released})


def _bias(deployment: Deployment, net: PreTrainedModel, anatomy: Anatomy, name: str) -> tuple[Tensor | None, bool]:
    """As it is served, and whether it is secret."""
    if name not in anatomy.shapes:
        return None, False
    value = deployment.rewritten[name] if name in deployment.rewritten else whole(net.get_parameter(name))
    return (
        value.detach().clone(),
        name in deployment.secured or name in deployment.offloaded or name in deployment.masks,
    )


def _replacement(own: Offloaded, bias: tuple[Tensor | None, bool]) -> Replacement:
    public, secret = {"matrix": own.public}, named_keys(own)
    if bias[0] is not None:
        (secret if bias[1] else public)["bias"] = bias[0]
    return Replacement(OffloadedProduct, {"steps": steps_of(own)}, public, secret)


@torch.no_grad()
def is_faithful(module: nn.Module, matrix: Tensor, bias: Tensor | None) -> bool:
    """Whether it computes the product of this upright matrix, to rounding."""
    x = torch.randn(8, matrix.shape[1], generator=torch.Generator().manual_seed(0)).to(matrix)
    wanted = nn.functional.linear(x.float(), matrix.float(), None if bias is None else bias.float())
    error = (module(x).float() - wanted).norm() / wanted.norm()
    return bool(error <= max(ROUNDING, 2 * torch.finfo(matrix.dtype).eps))
