"""The tensors that the enclave holds. The price counts them, and an export stores those that are secret."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from bench.api.enclave import is_product, named_keys
from bench.models.anatomy import Part, within
from bench.models.shards import whole
from bench.models.weights import weights_digest
from bench.serving.served import ServedModel


def as_stored(weight: Tensor, checkpoint_dtype: torch.dtype) -> Tensor:
    """The weight in the checkpoint's dtype, if it was only widened to be computed with. No value changes."""
    if weight.is_floating_point() and checkpoint_dtype.itemsize < weight.itemsize:
        narrow = weight.to(checkpoint_dtype)
        if torch.equal(narrow.to(weight.dtype), weight):
            return narrow
    return weight


def enclosed_parts(served: ServedModel) -> list[Part]:
    """The parts that run inside. A replaced module with no secret runs in the open, as an offloaded product does."""
    outside = [name for name, new in served.deployment.replaced.items() if not new.secret]
    return [p for p in served.parts if p.module not in outside and f"{p.module}.weight" not in served.offloaded]


def recoverable(served: ServedModel) -> list[str]:
    """The secured vectors and heads that follow from their release and its keys, so that nobody stores them."""
    return [
        name
        for name, own in served.offloaded.items()
        if name in served.secured
        and not is_product(served.anatomy, name)
        and own.given == weights_digest([("", served.plain.get_parameter(name))])
    ]


def _module_tensors(served: ServedModel, checkpoint_dtype: torch.dtype, secret: bool) -> dict[str, Tensor]:
    """The replaced modules' secret or public tensors, as `MODULE:NAME`. An offloaded product's bias is a weight."""
    recovered, found = set(recoverable(served)), {}
    for module, new in served.deployment.replaced.items():
        for name, tensor in (new.secret if secret else new.public).items():
            if not (name == "bias" and f"{module}.weight" in served.offloaded):
                found[f"{module}:{name}"] = tensor
            elif f"{module}.bias" not in recovered:
                found[f"{module}:{name}"] = as_stored(tensor, checkpoint_dtype)
    return found


def public_tensors_of(served: ServedModel, checkpoint_dtype: torch.dtype) -> dict[str, Tensor]:
    """The public tensors of replaced modules, as `MODULE:NAME`."""
    return _module_tensors(served, checkpoint_dtype, secret=False)


def secrets_of(served: ServedModel, checkpoint_dtype: torch.dtype) -> dict[str, Tensor]:
    """The secrets of replaced modules and the keys of disguised weights, as `OWNER:NAME`. Some may be shared."""
    found = _module_tensors(served, checkpoint_dtype, secret=True)
    for weight, own in served.offloaded.items():
        if not is_product(served.anatomy, weight):
            found |= {f"{weight}:{name}": key for name, key in named_keys(own).items()}
    return found


def belongs_to(buffer: str, served: ServedModel, chosen: Callable[[str], bool]) -> bool:
    """Whether all the weights that are nearest to a buffer are `chosen`. Defenses name only weights."""
    module = buffer.rpartition(".")[0]
    if nearest := [name for name in served.anatomy.shapes if not module or within(name, module)]:
        return all(map(chosen, nearest))
    return belongs_to(module, served, chosen)


def held_bytes(served: ServedModel, checkpoint_dtype: torch.dtype) -> int:
    """The size of all that is secret or runs inside. What has several names counts once."""
    anatomy, net = served.anatomy, served.plain
    inside = {name for part in enclosed_parts(served) for name in anatomy.weights(part)}
    inside |= served.secured.keys() - recoverable(served)
    # The original of a replaced module is shipped nowhere. A weight that is secured in part is needed whole.
    weights = sorted({anatomy.canonical[name] for name in inside if not served.is_replaced(name)})
    total = sum(as_stored(whole(net.get_parameter(name).detach()), checkpoint_dtype).nbytes for name in weights)
    stored = net.state_dict().keys()
    buffers = [
        buffer
        for name, buffer in net.named_buffers()
        if name in stored and not served.is_replaced(name) and belongs_to(name, served, inside.__contains__)
    ]
    others = [
        *buffers,
        *secrets_of(served, checkpoint_dtype).values(),
        *_public_tensors_inside(served, checkpoint_dtype),
    ]
    return total + sum({id(tensor): tensor.nbytes for tensor in others}.values())


def _public_tensors_inside(served: ServedModel, checkpoint_dtype: torch.dtype) -> Iterator[Tensor]:
    """Those of the replaced modules that run inside, and the bias that the enclave adds to an offloaded product."""
    parts = enclosed_parts(served)
    for name, tensor in public_tensors_of(served, checkpoint_dtype).items():
        module = name.partition(":")[0]
        block, own = served.anatomy.block(module), served.offloaded.get(f"{module}.weight")
        in_part = any(within(module, p.module) if p.module else p.first <= block <= p.last for p in parts)
        if in_part or (own and own.transfers and name == f"{module}:bias"):
            yield tensor
