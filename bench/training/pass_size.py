"""Choosing how many tokens go through the model at once, from the device's free memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from bench.api.replica import Replica, parameter_store_of
from bench.common import distributed
from bench.models.anatomy import Anatomy
from bench.models.device_policy import free_memory, policy_for
from bench.models.shards import is_sharded, local_tensor

FEWEST_TOKENS = 1024
"""A GPU's passes are a multiple of this many tokens. If even that is too many, activations are checkpointed."""
USABLE_SHARE = 0.8
"""The share of the free memory that is planned with. The rest is for fragmentation, and errors of the estimate."""
ANSWERS_SHARE = 0.25
"""The share of the usable memory that keeps the served model's answers for later epochs."""
LOGIT_COPIES = 5
"""About how many float32 tensors of the logits' size a loss holds at once."""


def smallest_pass(device: torch.device | str, trained_share: float) -> int:
    """Return the tokens of a pass on a CPU, or the fewest on a GPU, for a stage that trains this share of the weights.

    A stage that trains most of the weights needs the most memory, and a CPU is as fast on half as many tokens.
    """
    policy = policy_for(device)
    if policy.accelerator:
        return FEWEST_TOKENS
    return policy.pass_tokens // 2 if trained_share > 0.5 else policy.pass_tokens


def layer_bytes(width: int, mlp_width: int, autocast: bool) -> float:
    """Estimate what one layer keeps of one token for the backward pass."""
    return (10 * width + 4 * mlp_width) * (2.6 if autocast else 4)


def query_pass_tokens(anatomy: Anatomy, device: torch.device) -> int:
    """Return the size of a pass outside `train`, which may hold its whole logits and be differentiated in float32."""
    if not policy_for(device).accelerator:
        return smallest_pass(device, 0)
    per_token = anatomy.num_layers * _layer_bytes(anatomy, False) + 4 * LOGIT_COPIES * anatomy.config.vocab_size
    return _agreed(USABLE_SHARE * free_memory(device) / per_token, device)


class PassSize:
    """The size of a training stage's passes. Unless it is given, a GPU's follows its memory as the stage goes on."""

    def __init__(self, replica: Replica, trained: dict[str, int], given: int | None, reuses_answers: bool) -> None:
        """`trained` has the number of elements that this rank trains in each weight."""
        anatomy, self._device = replica.anatomy, replica.device
        policy, store = policy_for(self._device), parameter_store_of(replica)
        sharded = is_sharded(store.network.net)
        # Weights that are still to be drawn don't exist yet, nor do gradients, AdamW's moments and 16-bit copies.
        to_come = sum(local_tensor(store.parameters[name]).nbytes for name in store.deferred)
        spare = USABLE_SHARE * free_memory(self._device) - to_come - 14 * sum(trained.values())
        spare = max(spare - 4 * LOGIT_COPIES * policy.logits_at_once, 0)
        self.answer_bytes = ANSWERS_SHARE * spare if policy.accelerator and reuses_answers else 0
        """How much of the device's memory may keep answers."""
        self._spare = spare * (1 - ANSWERS_SHARE) if self.answer_bytes else spare
        self._layer = _layer_bytes(anatomy, replica.autocast)
        # One rank can't change the size alone, so a sharded stage keeps its first.
        self._adapts = self._unmeasured = policy.accelerator and not given and not sharded
        layers = anatomy.num_layers - max(min(map(anatomy.block, trained)), 0)
        if given or not policy.accelerator:
            self.tokens = given or smallest_pass(self._device, len(trained) / len(anatomy.shapes))
        elif sharded:  # Ranks divide the tokens, and checkpoint activations, but each has all of the model's output.
            own = 2 * self._layer + 4 * anatomy.hidden_size * layers
            shared = 4 * 8 * anatomy.hidden_size
            self.tokens = _agreed(self._spare / (own / distributed.world_size() + shared), self._device)
        else:
            self.tokens = _agreed(self._spare / ((layers + 1) * self._layer), self._device)

    @contextmanager
    def measuring(self, tokens: int) -> Iterator[None]:
        """Around the first forward pass, see what it keeps, and enlarge later passes if that is less than estimated.

        The estimate assumes that gradients pass through every layer above the lowest trained one.
        """
        unmeasured, self._unmeasured = self._unmeasured, False
        before = free_memory(self._device) if unmeasured else math.inf
        yield
        if before < math.inf:
            kept = max(before - free_memory(self._device), 0) / tokens
            self.tokens = max(self.tokens, _agreed(self._spare / (kept + self._layer), self._device))

    def shrink(self, failed: int) -> None:
        """Make later passes smaller than one of `failed` tokens, which ran out of memory."""
        self._unmeasured = False
        if self._adapts:
            self.tokens = min(self.tokens, _agreed(failed / 2, self._device))


def _layer_bytes(anatomy: Anatomy, autocast: bool) -> float:
    mlp_width = max(max(anatomy.shapes[name]) for name in anatomy.layer_weights([0]))
    return layer_bytes(anatomy.hidden_size, mlp_width, autocast)


def _agreed(tokens: float, device: torch.device) -> int:
    """Round a pass's size down, keep it within the device's limits, and take the smallest of all ranks."""
    most = policy_for(device).pass_tokens * distributed.world_size()
    return min(distributed.all_gather(max(int(min(tokens, most)) // FEWEST_TOKENS, 1) * FEWEST_TOKENS))
