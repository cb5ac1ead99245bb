"""From a victim and a deployment to the served model, and the secured parts that are cut from it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import groupby

import torch
from torch import Tensor

from bench.api.deployment import Deployment
from bench.errors import unknown
from bench.models.anatomy import EMBED, Part, within
from bench.models.codec import Codec
from bench.models.forward import Network
from bench.models.inference.predictor import Predictor
from bench.models.weights import variant


class Served:
    """The harness's view of a deployment. It holds secrets, so no attack is given one."""

    def __init__(self, victim: Network, codec: Codec, deployment: Deployment, stream: int) -> None:
        self.anatomy = anatomy = victim.anatomy
        self.deployment = deployment
        masks = {name: mask for name, mask in deployment.masks.items() if mask.any()}
        self.hidden: dict[str, Tensor | None] = {**masks, **dict.fromkeys(deployment.secured)}
        """Each secured weight under each of its names, with its mask if it is secured in part."""
        self._check()
        place = {"device": victim.net.device, "dtype": victim.net.dtype}
        self.plain = variant(victim.net, {name: value.to(**place) for name, value in deployment.rewritten.items()})
        """The victim's architecture with the deployment's weights: what a perfect copy would be."""
        net = variant(self.plain, {})
        for name, new in deployment.replaced.items():
            module = new.module(**new.options, **new.public, **new.secret)
            net.set_submodule(name, module.to(victim.net.device).eval().requires_grad_(False))
        self.network = Network(net, anatomy)
        self.predictor = Predictor(net, codec, deployment.transform, stream)
        self.parts = tuple(self._cut())

    @property
    def is_victim(self) -> bool:
        """Whether the served model computes just what the victim does."""
        return not (self.deployment.rewritten or self.deployment.replaced or self.deployment.transform)

    @property
    def releases(self) -> bool:
        """Whether the customer gets weights other than the victim's own."""
        return bool(self.deployment.released or self.deployment.rewritten or self.deployment.replaced)

    @property
    def secured_layers(self) -> list[int]:
        return sorted({self.anatomy.block(name) for name in self.hidden} - {EMBED, self.anatomy.num_layers})

    @property
    def secured_parameters(self) -> int:
        return self._count(self.hidden)

    @property
    def enclave_parameters(self) -> int:
        """What trusted hardware must hold. The original weights of a replaced module are shipped nowhere."""
        return self._count([name for name in self.hidden if not self.is_replaced(name)])

    @property
    def enclave_flops_share(self) -> float:
        """A replaced module with no secret can run in the open."""
        open_modules = [name for name, new in self.deployment.replaced.items() if not new.secret]
        parts = [part for part in self.parts if part.module not in open_modules]
        flops = self.anatomy.matrix_flops
        return sum(flops.get(name, 0) for part in parts for name in self.anatomy.weights(part)) / sum(flops.values())

    def _count(self, names: Iterable[str]) -> int:
        once = {self.anatomy.canonical[name]: self.hidden[name] for name in names}
        weights = [math.prod(self.anatomy.shapes[n]) if mask is None else int(mask.sum()) for n, mask in once.items()]
        secrets = [tensor.numel() for new in self.deployment.replaced.values() for tensor in new.secret.values()]
        return sum(weights + secrets)

    def is_replaced(self, name: str) -> bool:
        return any(within(name, module) for module in self.deployment.replaced)

    def _check(self) -> None:
        anatomy, deployment = self.anatomy, self.deployment
        for name in [*deployment.secured, *deployment.masks, *deployment.enclosed, *deployment.rewritten]:
            if name not in anatomy.shapes:
                raise ValueError(str(unknown("weight", name, anatomy.shapes)).partition(" Choose")[0])
        starts = deployment.released if deployment.start_from_released else {}
        for name, tensor in [*deployment.masks.items(), *deployment.rewritten.items(), *starts.items()]:
            if tuple(tensor.shape) != anatomy.shapes.get(name, tuple(tensor.shape)):
                raise ValueError(f"{name} has shape {anatomy.shapes[name]}, not {tuple(tensor.shape)}.")
        if any(mask.dtype != torch.bool for mask in deployment.masks.values()):
            raise ValueError("Masks must be boolean: True where a weight is secured.")
        for name in deployment.replaced:
            if name not in anatomy.cuttable or anatomy.block(name) in (EMBED, anatomy.num_layers):
                raise ValueError(f"{name} can't be replaced: name a module inside a decoder layer, such as its MLP.")
        for name, first in anatomy.canonical.items():
            ours, theirs = self.hidden.get(name, False), self.hidden.get(first, False)
            both_masks = isinstance(ours, Tensor) and isinstance(theirs, Tensor)
            if not (ours is theirs or (both_masks and bool(torch.as_tensor(ours == theirs).all()))):
                raise ValueError(
                    f"{name} is tied to {first}, so whoever reads one reads the other. Secure both alike, or neither."
                )

    def _cut(self) -> Iterator[Part]:
        """Each maximal run of whole blocks that is inside, and in other layers each maximal module."""
        anatomy = self.anatomy
        inside = {*self.hidden, *self.deployment.enclosed}
        inside |= set(filter(self.is_replaced, anatomy.shapes))
        pieces = {block: self._pieces(block, inside) for block in range(EMBED, anatomy.num_layers + 1)}
        for whole, run in groupby(pieces, key=lambda block: pieces[block] is None):
            blocks = list(run)
            if whole:
                yield Part(blocks[0], blocks[-1])
            else:
                yield from (Part(block, block, module) for block in blocks for module in pieces[block] or ())

    def _pieces(self, block: int, inside: set[str]) -> list[str] | None:
        """The block's modules that are inside, or None if all of it is."""
        anatomy = self.anatomy
        weights = anatomy.weights(Part(block, block))
        touched = [name for name in weights if name in inside]
        layer = f"{anatomy.layers_name}.{block}"
        replaced = {name for name in self.deployment.replaced if within(name, layer)}
        if not touched and not replaced:
            return []
        if touched == weights or block in (EMBED, anatomy.num_layers):
            return None
        modules = [name for name in anatomy.cuttable if within(name, layer) and name != layer]
        chosen = replaced
        for name in touched:
            holders = sorted((module for module in modules if within(name, module)), key=len)
            if not holders:
                return None
            full = [module for module in holders if inside.issuperset(anatomy.weights(Part(block, block, module)))]
            chosen.add(full[0] if full else holders[-1])
        return [m for m in modules if m in chosen and not any(within(m, other) for other in chosen - {m})]
