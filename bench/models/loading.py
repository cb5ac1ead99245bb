"""Loading a decoder-only model and its tokenizer. No code that comes with a model is run."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError

from bench.errors import InputError
from bench.models.codec import Codec
from bench.models.shards import shard
from bench.models.source import ModelSource

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


def load_config(source: ModelSource) -> PreTrainedConfig:
    import transformers
    from transformers.models.auto import modeling_auto as auto

    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(source.described, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"transformers can't read the configuration of {source.name}: {error}") from error
    # BERT and its kin have a causal class too, but their checkpoints were trained to look both ways.
    encoder = config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    if config.is_encoder_decoder or encoder or config.model_type not in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise InputError(
            f"{source.name} is a {config.model_type} model, not a decoder-only one. "
            "Give --model a causal language model, such as HuggingFaceTB/SmolLM2-135M."
        )
    return config


def load_skeleton(source: ModelSource) -> PreTrainedModel:
    """The model's modules and shapes, with no weights."""
    return skeleton_of(load_config(source))


def skeleton_of(config: PreTrainedConfig) -> PreTrainedModel:
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False)


def load_network(source: ModelSource, device: str, dtype: str) -> PreTrainedModel:
    """The model, frozen and with dropout off. An adapter is merged into its base."""
    from transformers import AutoModelForCausalLM

    if source.adapts:
        from peft import PeftModel

        base = load_network(source.adapts, device, dtype)
        try:
            net = PeftModel.from_pretrained(base, str(source.folder)).merge_and_unload()
        except (RuntimeError, ValueError, AttributeError, SafetensorError) as error:
            raise InputError(
                f"The adapter {source.name} doesn't merge into {source.adapts.name}: {error} "
                "Check base_model_name_or_path, or save the merged model and give --model that folder."
            ) from error
        # An adapter can train a tied head apart from the embeddings; a saved copy must not tie them again.
        net.config.tie_word_embeddings = net.get_output_embeddings().weight is net.get_input_embeddings().weight
    else:
        try:
            net, report = AutoModelForCausalLM.from_pretrained(
                source.folder,
                config=load_config(source),
                dtype=dtype,
                trust_remote_code=False,
                output_loading_info=True,
            )
        except (SafetensorError, OSError, RuntimeError) as error:
            raise InputError(
                f"The weights of {source.name} don't load: {error}. Copy or save the model again."
            ) from error
        if report["missing_keys"]:
            raise InputError(
                f"The checkpoint of {source.name} lacks {min(report['missing_keys'])}, which would be left random. "
                "Save the whole causal language model, head included."
            )
    return net.to(device).eval().requires_grad_(False)


def load_sharded(source: ModelSource, device: str, dtype: str) -> PreTrainedModel:
    """In the checkpoint's own dtype the weights are only mapped from their files, and each rank copies its rows."""
    net = load_network(source, "cpu", dtype if source.adapts else "auto")
    return shard(net, device, getattr(torch, dtype))


def load_codec(source: ModelSource, chat: bool) -> Codec:
    from transformers import AutoTokenizer

    owner = source if any(source.folder.glob("tokenizer*")) else source.adapts or source
    fix = "Save the model's own tokenizer into its folder with tokenizer.save_pretrained()."
    try:
        tokenizer = AutoTokenizer.from_pretrained(owner.folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{source.name} has no tokenizer that loads. {fix}") from error
    codec, rows = Codec(tokenizer, chat), load_config(source).get_text_config().vocab_size
    # Added tokens don't count: some published tokenizers have special ones that their text models lack.
    if tokenizer.vocab_size > rows or codec.decode(codec.encode("the")[len(codec.start) :]).strip() != "the":
        raise InputError(f"The tokenizer of {source.name} ({len(tokenizer)} tokens) doesn't fit it ({rows}). {fix}")
    if chat and not tokenizer.chat_template:
        raise InputError(f"{source.name} has no chat template. Leave out --chat-template, or use an instruct model.")
    return codec
