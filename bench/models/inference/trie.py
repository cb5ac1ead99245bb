"""Runs many token sequences as one tree, so that every shared prefix is computed once and nothing is padded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from bench.common.tensor_files import checksum
from bench.models.batch import upload
from bench.models.cpu.masks import additive_mask
from bench.models.device_policy import policy_for
from bench.models.inference.generation import common_length
from bench.models.inference.last_mlp import last_mlp_only_at
from bench.models.inference.lower_states import LowerStates
from bench.models.inference.predictor import prefix_keys
from bench.models.inference.tiled_mask import tiled_mask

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

    def noise_keys(self) -> Tensor:
        """Return, for each node, the last of the `prefix_keys` of the tokens that lead to it."""
        tokens, depths = self.tokens.tolist(), self.depths.tolist()
        # Within a branch, each node is the child of the one before it.
        branches = [0, *((self.depths.diff() != 1).nonzero()[:, 0] + 1).tolist(), len(self)]
        keys: list[int] = []
        path = [0]
        for first, end in pairwise(branches):
            branch = prefix_keys(tokens[first:end], path[depths[first]])
            path[depths[first] + 1 :] = branch
            keys += branch
        return torch.from_numpy(np.array(keys, np.int64))

    def logits(
        self, net: PreTrainedModel, read: Tensor, passes: int, lower: LowerStates | None = None
    ) -> Iterator[tuple[int, Tensor]]:
        """Run the trie through `net` in `passes` forward passes, and yield (nodes run so far, logits) after each.

        Logits are computed only at the nodes in `read`, which must be sorted.
        """
        from transformers import DynamicCache

        cache, cached = DynamicCache(), torch.empty(0, dtype=torch.long)
        key = f"{checksum(self.tokens, self.depths)} {passes}"
        around = lower.passes(net, key, passes, len(self)) if lower else lambda _: nullcontext()
        for number, nodes in enumerate(torch.arange(len(self)).tensor_split(passes)):
            first, end = int(nodes[0]), int(nodes[-1]) + 1
            low, high = torch.searchsorted(read, torch.tensor([first, end])).tolist()
            positions = upload(read[low:high] - first, net.device)
            visible = torch.cat([cached, nodes])
            # The model's own forward is called, because it applies any soft cap, scale or projection around the head.
            with around(number), last_mlp_only_at(net, positions, len(nodes)):
                logits = net(
                    upload(self.tokens[None, first:end], net.device),
                    position_ids=upload(self.depths[None, first:end], net.device),
                    attention_mask=self._masks(net, nodes, visible),
                    cache=cache,
                    use_cache=True,
                    logits_to_keep=positions,
                ).logits[0]
            ancestors = (self.ends[visible] > end).nonzero()[:, 0]
            cached = visible[ancestors]
            if len(cached) < len(visible):
                kept = upload(ancestors, net.device)
                for layer in (layer for layer in cache.layers if layer.is_initialized):
                    layer.keys, layer.values = layer.keys.index_select(2, kept), layer.values.index_select(2, kept)
            yield end, logits
            del logits

    def _masks(self, net: PreTrainedModel, nodes: Tensor, visible: Tensor) -> Tensor | dict[str, Tensor]:
        """Build the 4-D mask by which each node attends to its ancestors, within any sliding window."""
        depths = self.depths[visible]
        if policy_for(net.device).accelerator:
            additive = partial(tiled_mask, dtype=net.dtype, depth=int(depths.max()))
        else:
            additive = partial(additive_mask, dtype=net.dtype, device=net.device)
        visible, ends, depths = upload(torch.stack([visible, self.ends[visible], depths]), net.device)
        own = slice(len(visible) - len(nodes), None)
        ancestry = (visible <= visible[own, None]) & (visible[own, None] < ends)
        config = net.config
        if config.model_type not in _WINDOWED or config.sliding_window is None:
            return additive(ancestry)
        near = additive(ancestry & (depths[own, None] - config.sliding_window < depths))
        return (
            {"full_attention": additive(ancestry), "sliding_attention": near} if _WINDOWED[config.model_type] else near
        )
