"""Computes a model's loss in float32, whatever its dtype, upcasting one layer's weights at a time.

In half precision a loss depends on the hardware's rounding, and so would any choice that is based on it.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from bench.models.anatomy import EMBED, Part
from bench.models.batch import Batch, Query, upload
from bench.models.device_policy import policy_for
from bench.models.forward import Network
from bench.models.shards import BatchShard, copyable, full_tensor, is_sharded

if TYPE_CHECKING:
    from transformers import PreTrainedModel

HELD_VALUES = 2**26
"""The most hidden-state values kept between layers. If a layer has more weights than this, that number is used."""
PASS_TOKENS = 4096
"""The most tokens in one pass. That keeps a GPU busy in float32, and needs little memory."""


@torch.no_grad()
def answer_losses(
    victim: Network, samples: Sequence[Query], changed: Mapping[str, Tensor], advance: Callable[[int, int], None]
) -> list[float]:
    """Return each sample's cross-entropy in float32, summed over its answer tokens.

    `changed` holds weights that replace the victim's. Each is looked up only when its layer runs.
    """
    anatomy, device, sharded = victim.anatomy, victim.net.device, is_sharded(victim.net)
    network, count = Network(_empty_float32_copy(victim.net), anatomy), anatomy.num_layers
    aliases = {anatomy.canonical[name]: name for name in changed}

    def read(name: str) -> Tensor:
        return changed[aliases[name]] if name in aliases else full_tensor(victim.net.get_parameter(name).detach())

    @contextmanager
    def loaded(names: Sequence[str]) -> Iterator[None]:
        slots = {name: network.net.get_parameter(name) for name in map(anatomy.canonical.__getitem__, names)}
        before = [slot.data for slot in slots.values()]
        for name, slot in slots.items():
            slot.data = read(name).to(device, torch.float32)
        yield
        for slot, data in zip(slots.values(), before, strict=True):
            slot.data = data

    layer_size = sum(math.prod(anatomy.shapes[name]) for name in anatomy.layer_weights([0]))
    chunks = list(Batch(samples).split(max(HELD_VALUES, layer_size) // anatomy.hidden_size))
    found: list[float] = []
    pass_tokens = min(policy_for(device).pass_tokens, PASS_TOKENS)
    with torch.autocast(device.type, enabled=False), loaded(anatomy.embedding_weights + anatomy.head_weights):
        for done, chunk in enumerate(chunks):
            share = BatchShard(chunk) if sharded else None
            batches = list((share.batch if share else chunk).split(pass_tokens))
            hidden = [network.body(Part(EMBED, EMBED), batch) for batch in batches]
            for layer in range(count):
                advance(done * count + layer, len(chunks) * count)
                with loaded(anatomy.layer_weights([layer])):
                    for place, batch in enumerate(batches):
                        hidden[place] = network.body(Part(layer, layer), batch, hidden[place])
            losses = torch.cat([_token_losses(network, *pair) for pair in zip(batches, hidden, strict=True)])
            losses = (share.join(losses) if share else losses).cpu().double()
            found += [own.sum().item() for own in losses.split([len(query) for query in chunk.queries])]
            del hidden
    advance(len(chunks) * count, len(chunks) * count)
    return found


def _token_losses(network: Network, batch: Batch, hidden: Tensor) -> Tensor:
    """Return, for each token, the loss on the next token if that belongs to an answer, and otherwise 0."""
    losses = hidden.new_zeros(batch.tokens)
    at_once = max(policy_for(hidden.device).logits_at_once // network.anatomy.config.vocab_size, 1)
    for places in filter(len, batch.before_answer.split(at_once)):
        rows, answers = (upload(numbers, hidden.device) for numbers in (places, batch.ids[places + 1]))
        losses[rows] = cross_entropy(network.head(hidden[rows]), answers, reduction="none")
    return losses


def _empty_float32_copy(net: PreTrainedModel) -> PreTrainedModel:
    """Return a float32 copy of the model, with placeholder weights that have the right shapes and use no memory."""
    plain, nothing = copyable(net), torch.zeros((), dtype=torch.float32, device=net.device)
    slots = {id(weight): nn.Parameter(nothing.expand(weight.shape), False) for weight in plain.parameters()}
    empty, stored = copy.deepcopy(plain, slots), plain.state_dict()
    # A constant that the model computes itself, such as Gemma's scale for embeddings, was rounded as it was made.
    rounded = [
        name
        for name, buffer in empty.named_buffers()
        if name not in stored and buffer.dtype in (torch.float16, torch.bfloat16)
    ]
    empty.float()
    if rounded:
        from accelerate import init_empty_weights

        config = copy.deepcopy(plain.config)
        config.dtype = config.get_text_config().dtype = torch.float32
        with torch.random.fork_rng([]), init_empty_weights(include_buffers=False):
            fresh = type(plain)(config)
        for name in rounded:
            empty.get_buffer(name).copy_(fresh.get_buffer(name))
    return empty
