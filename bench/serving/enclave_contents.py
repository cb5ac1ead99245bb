"""The tensors that the enclave holds. They count towards its size, and an export stores those that are secret."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from bench.api.matrices import is_product
from bench.models.anatomy import Part, within
from bench.models.shards import full_tensor
from bench.serving.enclave import named_keys
from bench.serving.served import ServedModel


def as_stored(weight: Tensor, checkpoint_dtype: torch.dtype) -> Tensor:
    """Cast a weight to the checkpoint's narrower dtype if that changes no value. Otherwise return it as it is."""
    if weight.is_floating_point() and checkpoint_dtype.itemsize < weight.itemsize:
        narrow = weight.to(checkpoint_dtype)
        if torch.equal(narrow.to(weight.dtype), weight):
            return narrow
    return weight


def enclosed_parts(served: ServedModel) -> list[Part]:
    """Return the parts that run in the enclave. Offloaded products and modules with no secret run outside."""
    outside = [name for name, new in served.deployment.replaced.items() if not new.secret]
    return [p for p in served.parts if p.module not in outside and f"{p.module}.weight" not in served.offloaded]


def recoverable(served: ServedModel) -> list[str]:
    """Name the secured vectors and heads that need not be stored, since their release and its keys give them."""
    return [
        name
        for name, offloaded in served.offloaded.items()
        if name in served.secured
        and not is_product(served.anatomy, name)
        and offloaded.hides(full_tensor(served.plain.get_parameter(name)))
    ]


def _module_tensors(served: ServedModel, checkpoint_dtype: torch.dtype, secret: bool) -> dict[str, Tensor]:
    """Return the replaced modules' secret or public tensors, named `MODULE:NAME`.

    An offloaded product's bias is stored as any other weight is.
    """
    recovered, found = set(recoverable(served)), {}
    for module, new in served.deployment.replaced.items():
        for name, tensor in (new.secret if secret else new.public).items():
            if not (name == "bias" and f"{module}.weight" in served.offloaded):
                found[f"{module}:{name}"] = tensor
            elif f"{module}.bias" not in recovered:
                found[f"{module}:{name}"] = as_stored(tensor, checkpoint_dtype)
    return found


def public_tensors_of(served: ServedModel, checkpoint_dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the replaced modules' public tensors, named `MODULE:NAME`."""
    return _module_tensors(served, checkpoint_dtype, secret=False)


def secrets_of(served: ServedModel, checkpoint_dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the replaced modules' secrets and the disguised weights' keys, named `OWNER:NAME`.

    A tensor that several owners share appears under each of their names.
    """
    found = _module_tensors(served, checkpoint_dtype, secret=True)
    for weight, offloaded in served.offloaded.items():
        if not is_product(served.anatomy, weight):
            found |= {f"{weight}:{name}": key for name, key in named_keys(offloaded).items()}
    return found


def belongs_to(buffer: str, served: ServedModel, chosen: Callable[[str], bool]) -> bool:
    """Return whether `chosen` holds for every weight in the smallest module with weights that holds this buffer.

    Defenses name only weights, so a buffer is treated as the weights around it are.
    """
    module = buffer.rpartition(".")[0]
    if nearest := [name for name in served.anatomy.shapes if not module or within(name, module)]:
        return all(map(chosen, nearest))
    return belongs_to(module, served, chosen)


def held_bytes(served: ServedModel, checkpoint_dtype: torch.dtype) -> int:
    """Return the bytes of all tensors that are secret or are used in the enclave. A shared tensor counts once."""
    anatomy, net = served.anatomy, served.plain
    inside = {name for part in enclosed_parts(served) for name in anatomy.weights(part)}
    inside |= served.secured.keys() - recoverable(served)
    # The original of a replaced module is shipped nowhere. A weight that is secured in part is needed whole.
    weights = sorted({anatomy.canonical[name] for name in inside if not served.is_replaced(name)})
    total = sum(as_stored(full_tensor(net.get_parameter(name).detach()), checkpoint_dtype).nbytes for name in weights)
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
    """Yield the public tensors of the replaced modules in the enclave, and the offloaded products' biases."""
    parts = enclosed_parts(served)
    for name, tensor in public_tensors_of(served, checkpoint_dtype).items():
        module = name.partition(":")[0]
        block, offloaded = served.anatomy.block(module), served.offloaded.get(f"{module}.weight")
        in_part = any(within(module, p.module) if p.module else p.first <= block <= p.last for p in parts)
        if in_part or (offloaded and offloaded.transfers and name == f"{module}:bias"):
            yield tensor
