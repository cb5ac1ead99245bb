"""Building an attack's replica from a served model, without copying or drawing any weight before it is needed."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from bench.api.budget import Meter
from bench.api.matrices import is_product
from bench.api.replica import Replica, parameter_store_of
from bench.models.anatomy import Anatomy
from bench.models.cpu.matmul import can_stay_16_bit
from bench.models.forward import Network
from bench.models.parameter_store import SharedWeights
from bench.models.shards import full_tensor, is_sharded
from bench.models.weights import Init, LazyTensors, copy_with_weights, redraw
from bench.serving.oracle import Oracle
from bench.serving.served import ServedModel

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def fresh_replica(served: ServedModel, oracle: Oracle, meter: Meter, autocast: bool, seed: int, init: Init) -> Replica:
    """Return a replica with the public weights, whose secured ones are drawn from `seed` when they are first used."""
    plain, layers = served.plain, oracle.open_layers
    names = [name for name, _ in plain.named_parameters()]
    network = Network(copy_with_weights(plain, LazyTensors(names, partial(_held_at_first, served))), served.anatomy)
    # The served model's activations are reused only if they are as precise as the replica's would be.
    below = oracle.below if layers and (plain.dtype == torch.float32 or autocast) else None
    shared = SharedWeights(set(names) - set(served.secured), layers, below)
    replica = Replica(network, meter, autocast, shared, served.predictor.codec.possible_starts)
    deferred = {name: partial(_first_value, served, name, seed, init) for name in names if name in served.secured}
    parameter_store_of(replica).deferred.update(deferred)
    replica.mark([name for name in deferred if _starts_from_release(served, name)], "estimate")
    return replica


def _held_at_first(served: ServedModel, name: str) -> Tensor:
    """Return the served value of a public weight, or a placeholder that takes no memory for a secured one."""
    plain = served.plain
    if name in served.secured:
        dtype = _held_dtype(plain, served.anatomy, name)
        return torch.zeros((), dtype=dtype, device=plain.device).expand(served.anatomy.shapes[name])
    return as_replica_holds(plain, served.anatomy, name)


def as_replica_holds(net: PreTrainedModel, anatomy: Anatomy, name: str) -> Tensor:
    """Return a model's weight in the dtype that a replica keeps it in while it is frozen."""
    return full_tensor(net.get_parameter(name)).to(_held_dtype(net, anatomy, name))


def _held_dtype(net: PreTrainedModel, anatomy: Anatomy, name: str) -> torch.dtype:
    narrow = not is_sharded(net) and is_product(anatomy, name) and can_stay_16_bit(net, name)
    return net.dtype if narrow else torch.float32


def _starts_from_release(served: ServedModel, name: str) -> bool:
    return served.deployment.start_from_released and name in served.deployment.released


def _first_value(served: ServedModel, name: str, seed: int, init: Init) -> Tensor:
    """Return the value with which a replica starts a secured weight. Its unmasked elements are the public ones."""
    device, mask = served.plain.device, served.secured[name]
    if _starts_from_release(served, name):
        value = served.deployment.released[name].to(device)
    else:
        value = redraw(served.anatomy, name, seed, init, device)
    return value if mask is None else value.where(mask.to(device), served.public(name))
