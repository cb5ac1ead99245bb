"""A narrow random model that stands in for a real one, and a count of its memory at the real one's size."""

from __future__ import annotations

import copy
import math
import weakref
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from bench.models.loading.networks import skeleton_of
from bench.testing import VOCAB

WIDTH = 80
SIZES = {
    **dict.fromkeys(["hidden_size", "word_embed_proj_dim"], WIDTH),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "n_inner", "shared_expert_intermediate_size"], 208),
    "moe_intermediate_size": 56,
    "num_attention_heads": 2,
    "head_dim": 40,
    "vocab_size": VOCAB,
}
"""The sizes differ from each other and from usual batch sizes, so a shape tells a weight from an activation."""
MOST_PARAMETERS = 2e8
MOST_OPERATIONS = 100_000
VALUES_AN_OPERATION = 20_000
"""An operation that puts out this many values counts once more towards the limit."""


class TrialOver(BaseException):
    """Ends a dry run that has run long enough. A plugin's `except Exception` doesn't catch it."""


def narrow_model(config: PreTrainedConfig, dtype: str) -> PreTrainedModel:
    """Build a random model of the same family and depth, with narrow layers and a vocabulary of bytes."""
    config = copy.deepcopy(config)
    grouped = getattr(config, "num_key_value_heads", None) != config.num_attention_heads
    for name, value in {**SIZES, "num_key_value_heads": 1 if grouped else 2, "pad_token_id": 0}.items():
        if getattr(config, name, None) is not None:
            setattr(config, name, value)
    if skeleton_of(config).num_parameters() > MOST_PARAMETERS:
        raise ValueError(f"A {config.model_type} model can't be made narrow.")
    net = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype), trust_remote_code=False)
    return net.eval().requires_grad_(False)


class WeightMemory(TorchDispatchMode):
    """Tracks the peak bytes of new tensors that are shaped like a weight, each scaled to that weight's real size.

    That covers replicas, gradients, optimiser state, released matrices and a plugin's own copies, but no activations.
    `hidden_states` counts the activations apart. It raises `TrialOver` once it has seen too many operations.
    """

    def __init__(self, narrow: PreTrainedModel, real: PreTrainedModel, existing: Iterable[Tensor]) -> None:
        super().__init__()
        ratios = defaultdict(list)
        for name, weight in narrow.named_parameters():
            if weight.ndim > 1:
                ratios[_sides(weight)].append(real.get_parameter(name).numel() / weight.numel())
        self._ratios = {sides: fmean(found) for sides, found in ratios.items()}
        self._bytes = {id(tensor.untyped_storage()): 0.0 for tensor in existing}
        self._states: dict[int, float] = {}
        self._live = self.operations = self.peak = 0.0

    @property
    def hidden_states(self) -> float:
        """How many vectors of the model's width are alive, outside the tensors that are shaped like a weight."""
        return sum(self._states.values())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, Tensor) and not func.is_view:
                self.operations += 1 + tensor.numel() / VALUES_AN_OPERATION
                self._count(tensor)
        if self.operations > MOST_OPERATIONS:  # Unlike a time limit, this ends the dry run alike in every process.
            self.operations = -math.inf  # The code that cleans up may still run operations.
            raise TrialOver
        return result

    def _count(self, tensor: Tensor) -> None:
        ratio, is_state = self._ratios.get(_sides(tensor)), tensor.ndim > 1 and tensor.shape[-1] == WIDTH
        if (
            not (ratio or is_state)
            or (key := id(storage := tensor.untyped_storage())) in self._bytes
            or key in self._states
        ):
            return
        if ratio:
            self._bytes[key] = ratio * storage.nbytes()
            self._live += ratio * storage.nbytes()
            self.peak = max(self.peak, self._live)
            weakref.finalize(storage, self._release, key)
        else:
            self._states[key] = tensor.numel() / WIDTH
            weakref.finalize(storage, self._states.pop, key)

    def _release(self, key: int) -> None:
        self._live -= self._bytes.pop(key)


def _sides(tensor: Tensor) -> tuple[int, ...]:
    return tuple(sorted(tensor.shape[-2:]))
