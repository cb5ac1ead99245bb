"""Runs many token sequences as one tree, so that every shared prefix is computed once and nothing is padded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from bench.common.hashing import digest
from bench.models.cpu.masks import additive_mask
from bench.models.inference.generation import common_length
from bench.models.inference.last_mlp import last_mlp_only_at
from bench.models.inference.lower_states import LowerStates

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The maskable families that read `sliding_window`, and whether they take one mask for each type of layer.
_WINDOWED = {"mistral": False, "phi3": False, "gemma2": True, "qwen2": True, "qwen3": True}


class Trie:
    """A prefix tree of token sequences, with one node per token, numbered depth first.

    In that order the nodes below node `j` are exactly `j + 1` to `ends[j] - 1`, so one comparison gives an attention
    mask, and a run of nodes needs nothing from earlier runs but the ancestors of its first node.
    """

    def __init__(self, sequences: Sequence[list[int]], tails: Sequence[int]) -> None:
        """Build the trie, and store in `self.tails[i]` the nodes of the last `tails[i]` tokens of sequence `i`."""
        tokens: list[int] = []
        depths: list[int] = []
        ends: list[int] = []
        path: list[int] = []
        previous: Sequence[int] = []
        self.tails: list[list[int]] = [[] for _ in sequences]
        for i in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence, first = sequences[i], len(tokens)
            shared = common_length(previous, sequence)
            for node in path[shared:]:
                ends[node] = first
            tokens += sequence[shared:]
            depths += range(shared, len(sequence))
            ends += [0] * (len(tokens) - first)
            path[shared:] = range(first, len(tokens))
            self.tails[i] = path[len(path) - tails[i] :]
            previous = sequence
        for node in path:
            ends[node] = len(tokens)
        self.tokens, self.depths, self.ends = (torch.from_numpy(np.array(v, np.int64)) for v in (tokens, depths, ends))

    def __len__(self) -> int:
        return len(self.tokens)

    def logits(
        self, net: PreTrainedModel, read: Tensor, passes: int, lower: LowerStates | None = None
    ) -> Iterator[tuple[int, Tensor]]:
        """Run the trie through `net` in `passes` forward passes, and yield (nodes run so far, logits) after each.

        Logits are computed only at the nodes in `read`, which must be sorted.
        """
        from transformers import DynamicCache

        cache, cached = DynamicCache(), torch.empty(0, dtype=torch.long)
        key = digest(self.tokens.tolist(), self.depths.tolist(), passes)
        around = lower.passes(net, key, passes, len(self)) if lower else lambda _: nullcontext()
        for number, nodes in enumerate(torch.arange(len(self)).tensor_split(passes)):
            first, end = int(nodes[0]), int(nodes[-1]) + 1
            low, high = torch.searchsorted(read, torch.tensor([first, end])).tolist()
            positions = (read[low:high] - first).to(net.device)
            visible = torch.cat([cached, nodes])
            # The model's own forward is called, because it applies any soft cap, scale or projection around the head.
            with around(number), last_mlp_only_at(net, positions, len(nodes)):
                logits = net(
                    self.tokens[None, first:end].to(net.device),
                    position_ids=self.depths[None, first:end].to(net.device),
                    attention_mask=self._masks(net, nodes, visible),
                    cache=cache,
                    use_cache=True,
                    logits_to_keep=positions,
                ).logits[0]
            ancestors = (self.ends[visible] > end).nonzero()[:, 0]
            cached = visible[ancestors]
            if len(cached) < len(visible):
                for layer in (layer for layer in cache.layers if layer.is_initialized):
                    kept = ancestors.to(layer.keys.device)
                    layer.keys, layer.values = layer.keys.index_select(2, kept), layer.values.index_select(2, kept)
            yield end, logits
            del logits

    def _masks(self, net: PreTrainedModel, nodes: Tensor, visible: Tensor) -> Tensor | dict[str, Tensor]:
        """Build the 4-D mask by which each node attends to its ancestors, within any sliding window."""
        additive = partial(additive_mask, dtype=net.dtype, device=net.device)
        ancestry = (visible <= nodes[:, None]) & (nodes[:, None] < self.ends[visible])
        config = net.config
        if config.model_type not in _WINDOWED or config.sliding_window is None:
            return additive(ancestry)
        near = additive(ancestry & (self.depths[nodes, None] - self.depths[visible] < config.sliding_window))
        return (
            {"full_attention": additive(ancestry), "sliding_attention": near} if _WINDOWED[config.model_type] else near
        )
