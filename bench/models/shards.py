"""A model whose decoder layers are spread over the processes by FSDP2.

Each process holds some rows of each of their weights, and runs them on some of a batch's queries. What enters and
leaves the layers is whole and equal in all, as are the embeddings and the head, so no other code need know.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bench.common import distributed
from bench.models.anatomy import layers_name
from bench.models.batch import Batch, Query

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_skeletons: WeakKeyDictionary[nn.Module, tuple[PreTrainedModel, Any]] = WeakKeyDictionary()
"""FSDP's modules can't be copied, so each sharded model keeps a plain one with no weights, and its device mesh."""


def is_sharded(net: nn.Module) -> bool:
    return net in _skeletons


def structure(net: PreTrainedModel) -> PreTrainedModel:
    """A model that can be copied for its modules and buffers. Of a sharded one, it has no weights."""
    return _skeletons[net][0] if is_sharded(net) else net


def copy_structure(net: PreTrainedModel) -> PreTrainedModel:
    """As `structure`, but shared with no variant, so that it can be changed."""
    if is_sharded(net):
        _skeletons[net] = (copy.deepcopy(structure(net)), _skeletons[net][1])
    return structure(net)


def is_shard(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def whole(tensor: Any, name: str | None = None) -> Tensor:
    """Every process must ask at once. Where a plugin chooses what to ask for, `name` checks that they ask alike."""
    if not is_shard(tensor):
        return tensor
    if name and len(set(distributed.all_gather(name))) > 1:
        raise RuntimeError("The processes read weights in different orders. Loop over a list, and not over a set.")
    return tensor.full_tensor()


def local(tensor: Any) -> Tensor:
    """What this process holds of a weight or its gradient. Writing to it changes the original."""
    return tensor.detach().to_local() if is_shard(tensor) else tensor.detach()


def matching(value: Tensor, weight: Tensor) -> Tensor:
    """The rows of a whole tensor that go with `local(weight)`."""
    return _own_rows(value) if is_shard(weight) else value


def _own_rows(value: Tensor) -> Tensor:
    rows = -(-len(value) // distributed.world_size())
    return value[distributed.rank() * rows : (distributed.rank() + 1) * rows]


def shard(net: PreTrainedModel, device: str, dtype: torch.dtype) -> PreTrainedModel:
    """Only this process's rows of `net` are read, so one that is mapped from its files is never in memory whole."""
    from torch.distributed.device_mesh import init_device_mesh

    skeleton = _with(net, {id(weight): weight.to("meta") for weight in net.parameters()})
    for module in skeleton.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device, dtype if buffer.dtype == net.dtype else None))
    with distributed.printing_to_stderr():
        mesh = init_device_mesh(torch.device(device).type, (distributed.world_size(),))
    inside = f"{layers_name(net)}."
    held = {
        name: (_own_rows(weight) if name.startswith(inside) else weight).detach().to(device, dtype, copy=True)
        for name, weight in net.named_parameters()
    }
    return _assemble(skeleton, mesh, held)


def sharded_variant(net: PreTrainedModel, weights: Iterable[tuple[str, Tensor]]) -> PreTrainedModel:
    """Whole weights are cut as they come, so they need not all exist at once."""
    skeleton, mesh = _skeletons[net]
    first = {id(weight): name for name, weight in net.named_parameters()}
    held = {name: local(weight) for name, weight in net.named_parameters()}
    for name, value in weights:
        weight = net.get_parameter(name)
        held[first[id(weight)]] = matching(value.detach(), weight).clone()
    return _assemble(skeleton, mesh, held)


def in_first_process(net: PreTrainedModel) -> PreTrainedModel | None:
    """The whole model, in main memory if it has to be gathered. The other processes get None."""
    if not is_sharded(net):
        return net
    skeleton, gathered = _skeletons[net][0], {}
    for name, weight in net.named_parameters():
        value = whole(weight.detach())
        if distributed.rank() == 0:
            gathered[id(skeleton.get_parameter(name))] = value.cpu()
    return _with(skeleton, gathered) if gathered else None


def _with(net: PreTrainedModel, values: dict[int, Tensor]) -> PreTrainedModel:
    return copy.deepcopy(net, {key: nn.Parameter(value, requires_grad=False) for key, value in values.items()})


def _assemble(skeleton: PreTrainedModel, mesh: Any, held: dict[str, Tensor]) -> PreTrainedModel:
    from torch.distributed.fsdp import fully_shard, share_comm_ctx
    from torch.distributed.tensor import DTensor

    home = layers_name(skeleton)
    net = _with(
        skeleton,
        {
            id(weight): weight.to(held[name].dtype) if name.startswith(f"{home}.") else held[name]
            for name, weight in skeleton.named_parameters()
        },
    )
    # The model is never run whole in training, so each layer is a root of its own.
    for index, layer in enumerate(net.get_submodule(home)):
        fully_shard(layer, mesh=mesh, reshard_after_forward=True)
        layer.set_gradient_divide_factor(1)  # Each process has other tokens of one loss, so their gradients add up.
        layer.set_force_sum_reduction_for_comms(True)
        filled = {
            name: DTensor.from_local(
                held[f"{home}.{index}.{name}"], mesh, empty.placements, shape=empty.shape, stride=empty.stride()
            )
            for name, empty in layer.named_parameters()
        }
        layer.load_state_dict(filled, strict=False, assign=True)
    share_comm_ctx(list(net.get_submodule(home)))  # Or each root would keep its whole gradient until the pass ends.
    _skeletons[net] = (skeleton, mesh)
    return net


class Share:
    """This process's run of a batch's queries. One with none runs a token that is thrown away, to keep in step."""

    def __init__(self, batch: Batch) -> None:
        starts = [0, *accumulate(map(len, batch.queries))]
        evenly = (batch.tokens * number / distributed.world_size() for number in range(distributed.world_size() + 1))
        cuts = [min(range(len(starts)), key=lambda cut: abs(starts[cut] - even)) for even in evenly]
        self._sizes = [starts[last] - starts[first] for first, last in pairwise(cuts)]
        self.batch = Batch(batch.queries[cuts[distributed.rank()] : cuts[distributed.rank() + 1]] or [Query((0,))])

    def take(self, rows: Tensor) -> Tensor:
        own = _Exchange.apply(rows, self._sizes, _take, _join)
        return own if len(own) else torch.cat([own, rows[:1].detach()])

    def join(self, own: Tensor) -> Tensor:
        return _Exchange.apply(own[: self._sizes[distributed.rank()]], self._sizes, _join, _take)


def _take(rows: Tensor, sizes: list[int]) -> Tensor:
    return rows.split(sizes)[distributed.rank()].clone()


def _join(own: Tensor, sizes: list[int]) -> Tensor:
    padded = torch.cat([own, own.new_zeros(max(sizes) - len(own), *own.shape[1:])])
    pieces = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(pieces, padded)
    return torch.cat([piece[:size] for piece, size in zip(pieces, sizes, strict=True)])


class _Exchange(torch.autograd.Function):
    """Taking rows and joining them are each other's backward pass, since every process computes the same loss."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sizes: list[int], there: Any, back: Any) -> Tensor:
        ctx.sizes, ctx.back = sizes, back
        return there(rows, sizes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.back(gradient, ctx.sizes), None, None, None
