"""Rotary position encodings that depend on the length of the longest sequence in a pass."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def rotation(config: PreTrainedConfig, length: int) -> tuple[int, ...]:
    """Equal for two lengths at which the model rotates positions alike. Only such sequences may share a pass.

    It is empty for a model that rotates alike at every length.
    """
    found = []
    for rope in _ropes(config):
        if "dynamic" in rope["rope_type"]:
            found.append(max(length, config.max_position_embeddings))
        if rope["rope_type"] == "longrope" or (rope["rope_type"] != "default" and "long_mscale" in rope):
            found.append(int(length > rope["original_max_position_embeddings"]))
    return tuple(found)


def stays_stretched(config: PreTrainedConfig, length: int) -> bool:
    """Whether a pass of this length leaves the model's frequencies changed, until a short pass resets them."""
    return any("dynamic" in rope["rope_type"] and length > config.max_position_embeddings for rope in _ropes(config))


def _ropes(config: PreTrainedConfig) -> Iterator[dict[str, Any]]:
    """A model has one set of parameters, or one for each type of layer."""
    given = getattr(config, "rope_parameters", None) or {}
    return (rope for rope in (given, *given.values()) if isinstance(rope, dict) and rope.get("rope_type"))
