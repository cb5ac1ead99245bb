"""Loads the language model of a multimodal checkpoint, which also holds encoders for images or sound."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from bench.common.errors import InputError
from bench.models.anatomy import layers_name

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


def multimodal_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """Return the model class that loads a whole multimodal checkpoint, or None for a text-only model."""
    from transformers import MODEL_FOR_MULTIMODAL_LM_MAPPING

    return MODEL_FOR_MULTIMODAL_LM_MAPPING.get(type(config), None)


def needs_multimodal_class(config: PreTrainedConfig) -> bool:
    """Whether `AutoModelForCausalLM` can't load the checkpoint, though a multimodal class can."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    return type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and multimodal_class(config) is not None


def network_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """Return the model class for `config`: the causal LM class if there is one, or else the multimodal class."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    whole = multimodal_class(config)
    return whole if whole and needs_multimodal_class(config) else MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def decoder_name(net: PreTrainedModel) -> str:
    """Return the name of the module that holds the token embeddings and the decoder layers."""
    return layers_name(net).rpartition(".")[0]


def move_language_model(multimodal: PreTrainedModel, skeleton: PreTrainedModel) -> PreTrainedModel:
    """Fill the skeleton of a text model with the decoder and the head of `multimodal`. No weight is copied."""
    decoder = multimodal.get_submodule(decoder_name(multimodal))
    skeleton.set_submodule(decoder_name(skeleton), decoder)
    skeleton.set_output_embeddings(multimodal.get_output_embeddings())
    skeleton.config, skeleton.generation_config = decoder.config, multimodal.generation_config
    return skeleton


@torch.no_grad()
def check_runs_on_text(net: PreTrainedModel, name: str) -> None:
    """Raise `InputError` if a multimodal model can't run without an image or a sound."""
    if not needs_multimodal_class(net.config):
        return
    try:
        net(torch.arange(3, 8, device=net.device)[None], use_cache=False).logits  # noqa: B018
    except (TypeError, ValueError, AttributeError, RuntimeError, LookupError) as error:
        raise InputError(
            f"{name} is a {net.config.model_type} model, which doesn't run on text alone ({error}). "
            "Save its language model into a folder of its own, and give --model that."
        ) from error
