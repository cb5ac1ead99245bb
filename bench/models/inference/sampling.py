"""Samples tokens on the model's device, with the same draws on every device."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from bench.models import keyed_random
from bench.models.batch import upload

STEPS_AT_ONCE = 32
"""How many steps' random numbers are drawn together, since a GPU takes as long to draw a few as many."""


def draw_seeds(count: int, temperature: float, generator: torch.Generator | None) -> list[int]:
    """Draw a seed for each of `count` prompts. Greedy decoding draws nothing."""
    if not temperature:
        return [0] * count
    source = generator or torch.Generator()
    return torch.randint(2**62, (count,), generator=source, device=source.device).tolist()


class Sampler:
    """Chooses the next tokens of a batch of texts, step by step. A text's draws follow from its seed alone.

    It uses the Gumbel-max trick, whose choice rounding rarely changes. Inverting the distribution function would often
    give another token on another device. It chooses a group of tokens and then one of the group, which is as exact as
    one choice among all, and needs only twice the square root of the vocabulary in random numbers.
    """

    def __init__(self, seeds: Sequence[int], temperature: float, device: torch.device) -> None:
        self._temperature, self._step = temperature, 0
        self._seeds, self._gumbels = upload(torch.tensor(seeds), device), torch.empty(0)

    def choose(self, logits: Tensor, texts: Tensor) -> Tensor:
        """Return a token for each row of `logits`. `texts` holds each row's index among the seeds."""
        if not self._temperature:
            return logits.argmax(-1)
        side = math.isqrt(logits.shape[1] - 1) + 1
        of_groups, of_members = self._next_gumbels(side).index_select(0, texts).unbind(1)
        groups = pad(logits / self._temperature, (0, side**2 - logits.shape[1]), value=-math.inf).view(-1, side, side)
        group = (groups.logsumexp(-1) + of_groups).argmax(-1)
        members = groups.gather(1, group[:, None, None].expand(-1, 1, side))[:, 0]
        return group * side + (members + of_members).argmax(-1)

    def _next_gumbels(self, side: int) -> Tensor:
        block, place = divmod(self._step, STEPS_AT_ONCE)
        self._step += 1
        if not place:
            uniform = keyed_random.uniform(0, keyed_random.streams_of(self._seeds, block), STEPS_AT_ONCE * 2 * side)
            self._gumbels = uniform.log_().neg_().log_().neg_().unflatten(1, (STEPS_AT_ONCE, 2, side))
        return self._gumbels[:, place]
