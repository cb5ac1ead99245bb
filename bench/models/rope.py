"""Handles the variants of rotary position embeddings (RoPE) that depend on the longest sequence in a pass."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def rope_key(config: PreTrainedConfig, length: int) -> tuple[int, ...]:
    """Return an identifier of the RoPE frequencies that the model uses at this sequence length.

    Only sequences with equal identifiers may share a forward pass. It is empty if the frequencies never change.
    """
    found = []
    for rope in _ropes(config):
        if "dynamic" in rope["rope_type"]:
            found.append(max(length, config.max_position_embeddings))
        if rope["rope_type"] == "longrope" or (rope["rope_type"] != "default" and "long_mscale" in rope):
            found.append(int(length > rope["original_max_position_embeddings"]))
    return tuple(found)


def rescales_rope(config: PreTrainedConfig, length: int) -> bool:
    """Whether a pass of this length rescales dynamic RoPE's frequencies until a short pass resets them."""
    return any("dynamic" in rope["rope_type"] and length > config.max_position_embeddings for rope in _ropes(config))


def _ropes(config: PreTrainedConfig) -> Iterator[dict[str, Any]]:
    """Yield the model's RoPE parameters: one dict, or one for each type of layer."""
    given = getattr(config, "rope_parameters", None) or {}
    return (rope for rope in (given, *given.values()) if isinstance(rope, dict) and rope.get("rope_type"))
