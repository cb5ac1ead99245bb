"""Shards a model's decoder layers across ranks with FSDP2.

Each rank holds some rows of every layer weight, and runs the layers on some of a batch's queries. The layers' inputs
and outputs, the embeddings and the head are replicated on all ranks, so other code can ignore the sharding.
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
"""Each sharded model's unsharded copy on the meta device, and its device mesh. FSDP's own modules can't be copied."""


def is_sharded(net: nn.Module) -> bool:
    return net in _skeletons


def copyable(net: PreTrainedModel) -> PreTrainedModel:
    """Return a model that `deepcopy` can copy: `net` itself, or its copy on the meta device if it is sharded."""
    return _skeletons[net][0] if is_sharded(net) else net


def private_copyable(net: PreTrainedModel) -> PreTrainedModel:
    """Return `net` or, if it is sharded, its meta copy, first made private to `net` so that it can be changed."""
    if is_sharded(net):
        _skeletons[net] = (copy.deepcopy(copyable(net)), _skeletons[net][1])
    return copyable(net)


def is_shard(tensor: Tensor) -> bool:
    """Whether the tensor is a `DTensor`, of which this rank holds only a part."""
    return hasattr(tensor, "device_mesh")


def full_tensor(tensor: Any, name: str | None = None) -> Tensor:
    """Gather a sharded tensor from all ranks, or return any other tensor as it is. All ranks must call this together.

    If `name` is given, it is checked that all ranks are asking for the same weight.
    """
    if not is_shard(tensor):
        return tensor
    if name and len(set(distributed.all_gather(name))) > 1:
        raise RuntimeError("The processes read weights in different orders. Loop over a list, and not over a set.")
    return tensor.full_tensor()


def local_tensor(tensor: Any) -> Tensor:
    """Return a detached view of this rank's shard of a weight or gradient, or of all of it if it is unsharded."""
    return tensor.detach().to_local() if is_shard(tensor) else tensor.detach()


def local_rows(value: Tensor, weight: Tensor) -> Tensor:
    """Return the rows of the full tensor `value` that correspond to this rank's shard of `weight`."""
    return _rows_of_this_rank(value) if is_shard(weight) else value


def _rows_of_this_rank(value: Tensor) -> Tensor:
    rows = -(-len(value) // distributed.world_size())
    return value[distributed.rank() * rows : (distributed.rank() + 1) * rows]


def shard(net: PreTrainedModel, device: str, dtype: torch.dtype) -> PreTrainedModel:
    """Return a copy of `net` on `device`, with its decoder layers sharded across the ranks.

    Only this rank's rows of the layers are read, so a memory-mapped model is never loaded whole.
    """
    from torch.distributed.device_mesh import init_device_mesh

    skeleton = _copy_with(net, {id(weight): weight.to("meta") for weight in net.parameters()})
    for module in skeleton.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device, dtype if buffer.dtype == net.dtype else None))
    with distributed.printing_to_stderr():
        mesh = init_device_mesh(torch.device(device).type, (distributed.world_size(),))
    inside = f"{layers_name(net)}."
    held = {
        name: (_rows_of_this_rank(weight) if name.startswith(inside) else weight).detach().to(device, dtype, copy=True)
        for name, weight in net.named_parameters()
    }
    return _assemble(skeleton, mesh, held)


def sharded_copy_with_weights(net: PreTrainedModel, weights: Iterable[tuple[str, Tensor]]) -> PreTrainedModel:
    """Return a copy of a sharded model with these full weights replaced. Each is sharded as soon as it is read."""
    skeleton, mesh = _skeletons[net]
    first = {id(weight): name for name, weight in net.named_parameters()}
    held = {name: local_tensor(weight) for name, weight in net.named_parameters()}
    for name, value in weights:
        weight = net.get_parameter(name)
        held[first[id(weight)]] = local_rows(value.detach(), weight).clone()
    return _assemble(skeleton, mesh, held)


def gather_to_rank_zero(net: PreTrainedModel) -> PreTrainedModel | None:
    """Gather a sharded model onto rank 0's CPU, and return None on other ranks. Return any other model as it is."""
    if not is_sharded(net):
        return net
    skeleton, gathered = _skeletons[net][0], {}
    for name, weight in net.named_parameters():
        value = full_tensor(weight.detach())
        if distributed.rank() == 0:
            gathered[id(skeleton.get_parameter(name))] = value.cpu()
    return _copy_with(skeleton, gathered) if gathered else None


def _copy_with(net: PreTrainedModel, values: dict[int, Tensor]) -> PreTrainedModel:
    """Copy a model, replacing each parameter whose `id` is in `values`."""
    return copy.deepcopy(net, {key: nn.Parameter(value, requires_grad=False) for key, value in values.items()})


def _assemble(skeleton: PreTrainedModel, mesh: Any, held: dict[str, Tensor]) -> PreTrainedModel:
    """Build an FSDP model from a model on the meta device and this rank's tensors `held`."""
    from torch.distributed.fsdp import fully_shard, share_comm_ctx
    from torch.distributed.tensor import DTensor

    home = layers_name(skeleton)
    net = _copy_with(
        skeleton,
        {
            id(weight): weight.to(held[name].dtype) if name.startswith(f"{home}.") else held[name]
            for name, weight in skeleton.named_parameters()
        },
    )
    # The model is never run whole in training, so each layer is a root of its own.
    for index, layer in enumerate(net.get_submodule(home)):
        fully_shard(layer, mesh=mesh, reshard_after_forward=True)
        layer.set_gradient_divide_factor(1)  # The ranks hold different tokens of one loss, so gradients add up.
        layer.set_force_sum_reduction_for_comms(True)
        filled = {
            name: DTensor.from_local(
                held[f"{home}.{index}.{name}"], mesh, empty.placements, shape=empty.shape, stride=empty.stride()
            )
            for name, empty in layer.named_parameters()
        }
        layer.load_state_dict(filled, strict=False, assign=True)
    share_comm_ctx(list(net.get_submodule(home)))  # Otherwise each root keeps its full gradient until the pass ends.
    _skeletons[net] = (skeleton, mesh)
    return net


class BatchShard:
    """This rank's slice of a batch's queries. A rank with no query runs a dummy token, to join the collectives."""

    def __init__(self, batch: Batch) -> None:
        starts = [0, *accumulate(map(len, batch.queries))]
        evenly = (batch.tokens * number / distributed.world_size() for number in range(distributed.world_size() + 1))
        cuts = [min(range(len(starts)), key=lambda cut: abs(starts[cut] - even)) for even in evenly]
        self._sizes = [starts[last] - starts[first] for first, last in pairwise(cuts)]
        self.batch = Batch(batch.queries[cuts[distributed.rank()] : cuts[distributed.rank() + 1]] or [Query((0,))])

    def take(self, rows: Tensor) -> Tensor:
        """Select this rank's tokens from a tensor that has a row for each token of the whole batch."""
        own = _Exchange.apply(rows, self._sizes, _take, _join)
        return own if len(own) else torch.cat([own, rows[:1].detach()])

    def join(self, own: Tensor) -> Tensor:
        """Gather every rank's rows into one tensor for the whole batch."""
        return _Exchange.apply(own[: self._sizes[distributed.rank()]], self._sizes, _join, _take)


def _take(rows: Tensor, sizes: list[int]) -> Tensor:
    return rows.split(sizes)[distributed.rank()].clone()


def _join(own: Tensor, sizes: list[int]) -> Tensor:
    padded = torch.cat([own, own.new_zeros(max(sizes) - len(own), *own.shape[1:])])
    pieces = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(pieces, padded)
    return torch.cat([piece[:size] for piece, size in zip(pieces, sizes, strict=True)])


class _Exchange(torch.autograd.Function):
    """Applies `_take` or `_join`, with the other as its backward pass, since every rank computes the same loss."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sizes: list[int], there: Any, back: Any) -> Tensor:
        ctx.sizes, ctx.back = sizes, back
        return there(rows, sizes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.back(gradient, ctx.sizes), None, None, None
