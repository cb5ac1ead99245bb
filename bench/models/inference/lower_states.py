"""Caches the output of the victim's lower layers, to score replicas that share those layers without rerunning them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from bench.models.anatomy import EMBED, Anatomy, Part
from bench.models.taps import first_tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel

MOST_BYTES = 500_000_000
"""The most of the device's memory that the cache may use. A task that doesn't fit runs through all the layers."""


class LowerStates:
    """Caches the hidden states after the victim's first `layers` layers, for each forward pass over a trie."""

    def __init__(self, victim: PreTrainedModel, anatomy: Anatomy, layers: int) -> None:
        self._victim, self._anatomy, self.layers = victim, anatomy, layers
        self._states: dict[str, list[Tensor]] = {}

    def matches_victim(self, net: PreTrainedModel) -> bool:
        """Whether `net` has the victim's embeddings and lower layers. It must have the victim's architecture."""
        names = self._anatomy.weights(Part(EMBED, self.layers - 1))
        pairs = ((net.get_parameter(name), self._victim.get_parameter(name)) for name in names)
        return all(ours.is_set_to(theirs) or torch.equal(ours, theirs) for ours, theirs in pairs)

    def passes(
        self, net: PreTrainedModel, key: str, count: int, tokens: int
    ) -> Callable[[int], AbstractContextManager[Any]]:
        """Return a function from a pass's number to the context manager to run that pass in.

        The context skips the lower layers if their output is cached under `key`, and otherwise records it if it fits.
        The trie has `tokens` nodes, which run in `count` passes.
        """
        lower = list(net.get_submodule(self._anatomy.layers_name))[: self.layers]
        if cached := self._states.get(key):
            return lambda number: self._skipping(lower, cached[number].clone())
        held = sum(state.nbytes for states in self._states.values() for state in states)
        if held + tokens * self._anatomy.hidden_size * net.dtype.itemsize > MOST_BYTES:
            return lambda _: nullcontext()
        recorded: list[Tensor] = []

        def record(_: nn.Module, __: Any, output: Any) -> None:
            recorded.append(first_tensor(output).clone())
            if len(recorded) == count:
                self._states[key] = recorded

        return lambda _: lower[-1].register_forward_hook(record)

    @contextmanager
    def _skipping(self, layers: list[nn.Module], state: Tensor) -> Iterator[None]:
        outputs = self._anatomy.layer_outputs
        for layer in layers:
            vars(layer)["forward"] = lambda *_, **__: (state, *[None] * (outputs - 1)) if outputs else state
        try:
            yield
        finally:
            for layer in layers:
                del vars(layer)["forward"]
