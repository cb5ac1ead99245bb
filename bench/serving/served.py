"""Building the served model from a victim and a deployment, and finding its secured parts."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import chain

import torch
from torch import Tensor, nn

from bench.api.deployment import Deployment
from bench.api.matrices import is_product, upright
from bench.common.errors import unknown_name
from bench.models.anatomy import EMBED, within
from bench.models.codec import Codec
from bench.models.forward import Network
from bench.models.inference.predictor import Predictor
from bench.models.shards import full_tensor
from bench.models.weights import copy_with_weights
from bench.serving.enclave import expand_offloaded, is_faithful
from bench.serving.placement import Placement


class ServedModel:
    """The victim with a deployment applied to it. It holds the secrets, so no attack is given one."""

    def __init__(self, victim: Network, codec: Codec, deployment: Deployment, stream: int) -> None:
        self.anatomy = anatomy = victim.anatomy
        self.deployment = deployment = expand_offloaded(deployment, victim.net, anatomy)
        self.offloaded = deployment.offloaded
        masks = {name: mask for name, mask in deployment.masks.items() if mask.any()}
        self.secured: dict[str, Tensor | None] = {**masks, **dict.fromkeys(deployment.secured)}
        """Each secured weight under each of its names, with its mask if it is secured in part."""
        self._check()
        place = {"device": victim.net.device, "dtype": victim.net.dtype}
        self.plain = copy_with_weights(
            victim.net, {name: value.to(**place) for name, value in deployment.rewritten.items()}
        )
        """The victim's architecture with the deployment's weights: what a perfect copy would be."""
        net = copy_with_weights(self.plain, {})
        modules = {
            name: new.module(**new.options, **new.public, **new.secret)
            .to(victim.net.device)
            .eval()
            .requires_grad_(False)
            for name, new in deployment.replaced.items()
        }
        # If every new module computes what the victim's does, the victim is served and its scores are reused.
        self._modules_differ = not all(self._is_faithful(name, module) for name, module in modules.items())
        for name, module in modules.items() if self._modules_differ else ():
            net.set_submodule(name, module)
        self.network = Network(net, anatomy)
        self.predictor = Predictor(net, codec, deployment.transform, stream)
        self.placement = Placement(self.network, Network(self.plain, anatomy), deployment, self.secured)
        self.parts = self.placement.parts
        self.training_flops = 0.0
        """The FLOPs that the defense spent on training, which the vendor pays once."""
        if deployment.output != "logits" and not self.placement.encloses(anatomy.head_matrix):
            raise ValueError(
                f"The output {deployment.output} needs the head to run in the enclave, or the customer computes every "
                "logit. Add anatomy.head_weights to the weights that are enclosed or secured."
            )

    @property
    def is_victim(self) -> bool:
        """Whether the served model computes just what the victim does."""
        return not (self.deployment.rewritten or self._modules_differ or self.deployment.transform)

    @property
    def releases(self) -> bool:
        """Whether the customer gets weights other than the victim's own."""
        return bool(self.deployment.released or self.deployment.rewritten or self.deployment.replaced)

    @property
    def has_scheme(self) -> bool:
        """Whether the deployment releases weights or changes the logits, so that attacks can aim at how it does so."""
        return self.releases or self.deployment.transform is not None

    @property
    def open_layers(self) -> int:
        """The number of public layers below the first secured part."""
        return max(min([self.parts[0].first, *self.placement.locks.keys]), 0) if self.parts else 0

    @property
    def secured_layers(self) -> list[int]:
        return sorted({self.anatomy.block(name) for name in self.secured} - {EMBED, self.anatomy.num_layers})

    @property
    def secured_parameters(self) -> int:
        modules = (new for name, new in self.deployment.replaced.items() if f"{name}.weight" not in self.offloaded)
        return self.count(self.secured) + sum(tensor.numel() for new in modules for tensor in new.secret.values())

    def public(self, name: str) -> Tensor:
        """Return a weight that is not wholly secured as the customer reads it, with zeros at any secured elements."""
        weight, mask = full_tensor(self.plain.get_parameter(name), name), self.secured.get(name)
        return weight if mask is None else weight.masked_fill(mask.to(weight.device), 0)

    def count(self, names: Iterable[str]) -> int:
        """Count the secured elements of the named weights. Tied weights count once."""
        once = {self.anatomy.canonical[name]: self.secured[name] for name in names}
        return sum(math.prod(self.anatomy.shapes[n]) if mask is None else int(mask.sum()) for n, mask in once.items())

    def _is_faithful(self, name: str, module: nn.Module) -> bool:
        if (weight := f"{name}.weight") not in self.offloaded or self.offloaded[weight].rounded:
            return False
        bias = full_tensor(self.plain.get_parameter(f"{name}.bias")) if f"{name}.bias" in self.anatomy.shapes else None
        matrix = upright(self.anatomy, weight, full_tensor(self.plain.get_parameter(weight)))
        # A change to the fine-tuning can be smaller than the rounding error, so the matrix's hash must match too.
        return self.offloaded[weight].hides(matrix) and is_faithful(module, matrix, bias)

    def is_replaced(self, name: str) -> bool:
        """Return whether the named weight or buffer lies in a module that the deployment replaces."""
        return any(within(name, module) for module in self.deployment.replaced)

    def _check(self) -> None:
        anatomy, deployment = self.anatomy, self.deployment
        for name in chain(self.secured, deployment.masks, deployment.enclosed, deployment.rewritten, deployment.padded):
            if name not in anatomy.shapes:
                raise ValueError(str(unknown_name("weight", name, anatomy.shapes)).partition(" Choose")[0])
        starts = deployment.released if deployment.start_from_released else {}
        for name, tensor in [*deployment.masks.items(), *deployment.rewritten.items(), *starts.items()]:
            if tuple(tensor.shape) != anatomy.shapes.get(name, tuple(tensor.shape)):
                raise ValueError(f"{name} has shape {anatomy.shapes[name]}, not {tuple(tensor.shape)}.")
        if any(mask.dtype != torch.bool for mask in deployment.masks.values()):
            raise ValueError("Masks must be boolean: True where a weight is secured.")
        for name in deployment.replaced:
            if name not in anatomy.cuttable or anatomy.block(name) in (EMBED, anatomy.num_layers):
                raise ValueError(f"{name} can't be replaced: name a module inside a decoder layer, such as its MLP.")
        for name in deployment.padded:
            if not is_product(anatomy, name):
                raise ValueError(f"{name} can't be padded. Take the names from bench.matrices(victim).")
            if name in self.secured or name in deployment.enclosed or self.is_replaced(name):
                raise ValueError(
                    f"{name} is padded, so the host must have it. It can't be secured, enclosed or replaced too. "
                    "To disguise a matrix behind pads, use Offloaded."
                )
        for name, first in anatomy.canonical.items():
            ours, theirs = self.secured.get(name, False), self.secured.get(first, False)
            both_masks = isinstance(ours, Tensor) and isinstance(theirs, Tensor)
            if not (ours is theirs or (both_masks and bool(torch.as_tensor(ours == theirs).all()))):
                raise ValueError(
                    f"{name} is tied to {first}, so whoever reads one reads the other. Secure both alike, or neither."
                )
