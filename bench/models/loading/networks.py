"""Loads a decoder-only model and its tokenizer. Code that comes with a checkpoint is never run."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from functools import cache
from pickle import UnpicklingError
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from bench.common.errors import InputError
from bench.models.codec import Codec
from bench.models.loading import adapters, multimodal, quantised
from bench.models.loading.checkpoint import VOCABULARIES, Stored, damaged, read_settings, stored_tensors
from bench.models.loading.source import ModelSource
from bench.models.shards import shard
from bench.models.ties import set_tied

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

log = logging.getLogger(__name__)

_HEADS = ("lm_head.weight", "embed_out.weight", "language_model.lm_head.weight")
_FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def load_config(source: ModelSource) -> PreTrainedConfig:
    """Return the configuration of the model that `load_network` would return, after dequantising and merging.

    Its vocabulary size and its `tie_word_embeddings` may differ from those in config.json.
    """
    if source.adapter_base:
        adapters.check_kind(source)
        config = load_config(source.adapter_base)
        base = skeleton_of(config)
        config.get_text_config().vocab_size = adapters.tuned_rows(source, base)
        touched = adapters.is_tied(base) and adapters.vocabulary_tensors(source, base)
        untied = touched and not _stays_tied(source, source.digest)
    else:
        config, tensors = _read_config(source), stored_tensors(source.folder, source.name)
        quantised.check_undeclared(source.folder, source.name, tensors)
        quantised.forget_quantisation(config)
        untied = _stores_own_head(config, tensors)
    if untied:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return config


@cache
def _stays_tied(source: ModelSource, content: str) -> bool:
    """Merge the adapter to find out whether the head stays tied to the embeddings. `content` is only a cache key."""
    return adapters.is_tied(_load_merged(source, "auto", verify=False))


def _stores_own_head(config: PreTrainedConfig, tensors: Mapping[str, Stored]) -> bool:
    """Whether the checkpoint stores a head that differs from the embeddings, although its config ties the two.

    transformers then leaves the head untied.
    """
    head = next((key for key in _HEADS if key in tensors), None)
    if not head or not getattr(config, "tie_word_embeddings", False):
        return False

    def read(key: str) -> Tensor:
        with safe_open(tensors[key].file, "pt") as opened:
            return opened.get_tensor(key)

    tied = skeleton_of(config).all_tied_weights_keys.get(head.removeprefix("language_model."), "")
    # A multimodal checkpoint stores the embeddings under other parents than they have once loaded.
    ending = "." + ".".join(tied.split(".")[-2:])
    alike = (key for key in tensors if key.endswith(ending) and tensors[key].shape == tensors[head].shape)
    embeddings = tied if tied in tensors else next(alike, None)
    return embeddings is not None and not torch.equal(read(head), read(embeddings))


def _read_config(source: ModelSource) -> PreTrainedConfig:
    """Read config.json as it is, and raise `InputError` unless it describes a decoder-only model."""
    import transformers
    from transformers.models.auto import modeling_auto as auto

    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    except Exception as error:  # Each family checks its fields in its own way.
        raise InputError(f"transformers can't read the configuration of {source.name}: {error}") from error
    # Encoders such as BERT have a causal class too, but their checkpoints were trained with bidirectional attention.
    encoder = config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    causal = config.model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or multimodal.needs_multimodal_class(config)
    if config.is_encoder_decoder or config.get_text_config().is_encoder_decoder or encoder or not causal:
        raise InputError(
            f"{source.name} is a {config.model_type} model, not a decoder-only one. "
            "Give --model a causal language model, such as HuggingFaceTB/SmolLM2-135M."
        )
    return config


def load_skeleton(source: ModelSource) -> PreTrainedModel:
    """Build the model on the meta device, with its modules and shapes but no weight values."""
    return skeleton_of(load_config(source))


def auto_class(config: PreTrainedConfig, whole: bool = False) -> Any:
    """Return the auto class of transformers that loads a checkpoint with this configuration.

    Of some multimodal families `AutoModelForCausalLM` takes only the language model, unless `whole` asks for all.
    """
    from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM

    return AutoModelForMultimodalLM if whole or multimodal.needs_multimodal_class(config) else AutoModelForCausalLM


def skeleton_of(config: PreTrainedConfig, whole: bool = False) -> PreTrainedModel:
    """Build a model from `config` on the meta device."""
    try:
        with torch.device("meta"):
            return auto_class(config, whole).from_config(config, trust_remote_code=False)
    except Exception as error:  # A value that the configuration lets through may fail anywhere in the model's code.
        raise InputError(
            f"transformers can't build a {config.model_type} model from its config.json ({error!r}). "
            "Correct that file, or upgrade transformers."
        ) from error


def load_network(source: ModelSource, device: str, dtype: str) -> PreTrainedModel:
    """Load a model, frozen and in eval mode. An adapter is merged into its base, and weights are dequantised."""
    if source.adapter_base:
        adapters.check_kind(source)
    stored = source.adapter_base or source
    net = _load_merged(source, dtype) if source.adapter_base else _load_checkpoint(source, dtype)
    if quantised.method_of(stored.folder):
        log.warning(
            "%s is quantised with bitsandbytes. Its weights are dequantised to %s, and every figure is for those.",
            stored.name,
            str(net.dtype).removeprefix("torch."),
        )
    if source.adapter_base and (source.folder / "generation_config.json").exists():
        net.generation_config = load_generation_config(source)
    net = net.to(device).eval().requires_grad_(False)
    multimodal.check_runs_on_text(net, source.name)
    return net


def _load_merged(adapter: ModelSource, dtype: str, verify: bool = True) -> PreTrainedModel:
    """Merge an adapter into its base, loaded in the class it was trained on. The result has the usual class."""
    assert adapter.adapter_base
    config = load_config(adapter.adapter_base)
    whole = _tuned_on_multimodal_class(adapter, config)
    base = _load_checkpoint(adapter.adapter_base, dtype, whole)
    multimodal.check_runs_on_text(base, adapter.adapter_base.name)
    net = adapters.merge(adapter, base, verify)
    if whole:
        net = multimodal.move_language_model(net, skeleton_of(config))
        set_tied(net, adapters.is_tied(net))
    return net


def _tuned_on_multimodal_class(adapter: ModelSource, config: PreTrainedConfig) -> bool:
    """Whether the adapter was trained on a whole multimodal model whose text model is usually loaded alone."""
    if multimodal.multimodal_class(config) in (None, type(skeleton_of(config))):
        return False
    prefix = f"base_model.model.{multimodal.decoder_name(skeleton_of(config, whole=True))}."
    return any(key.startswith(prefix) for key in adapters.tensor_shapes(adapter))


def _load_checkpoint(source: ModelSource, dtype: str, whole: bool = False) -> PreTrainedModel:
    config, packed = load_config(source), quantised.method_of(source.folder)
    options = {"config": _read_config(source), "device_map": "cpu"} if packed else {"config": config}
    try:
        net, report = auto_class(config, whole).from_pretrained(
            source.folder, dtype=dtype, trust_remote_code=False, output_loading_info=True, **options
        )
        net = quantised.dequantise(net) if packed else net
    except (SafetensorError, UnpicklingError, EOFError, OSError, RuntimeError) as error:
        raise damaged(source.name, error) from error
    if report["missing_keys"]:
        raise InputError(
            f"The checkpoint of {source.name} lacks {min(report['missing_keys'])}, which would be left random. "
            "Save the whole causal language model, head included."
        )
    if unused := [key for key in report["unexpected_keys"] if _belongs_in(net, key)]:
        raise InputError(
            f"The checkpoint of {source.name} holds {min(unused)}, which the model that its config.json describes "
            "would leave out. Give it the config.json that it was trained with."
        )
    if getattr(net.config, "tie_word_embeddings", False) and not adapters.is_tied(net):
        set_tied(net, False)
    return net


def _belongs_in(net: PreTrainedModel, key: str) -> bool:
    """Whether an unexpected checkpoint key is part of the language model, unlike a value head or an old mask."""
    for name, module in net.named_modules():
        if any(full.startswith(f"{name}.") for full in (key, f"{net.base_model_prefix}.{key}")):
            in_layers = isinstance(module, nn.ModuleList) and key.endswith("weight")
            if in_layers or isinstance(getattr(module, "weight", None), Tensor):
                return True
    return False


def load_generation_config(source: ModelSource) -> GenerationConfig:
    """Load generation_config.json, preferring an adapter's to its base's. Without one, derive it from config.json."""
    from transformers import GenerationConfig

    for folder in (source.folder, source.config_folder):
        if read_settings(folder / "generation_config.json"):
            try:
                return GenerationConfig.from_pretrained(folder)
            except (OSError, ValueError, TypeError) as error:
                raise InputError(f"The generation_config.json of {source.name} needs correcting: {error}") from error
    return GenerationConfig.from_model_config(_read_config(source.adapter_base or source))


def with_rows(weight: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Resize a base model's weight to the tuned model's vocabulary. Rows for added tokens get the mean row."""
    if not shape or shape[0] == len(weight):
        return weight
    if shape[0] < len(weight):
        return weight[: shape[0]]
    mean = weight.mean(0, dtype=torch.float32).to(weight.dtype)
    return torch.cat([weight, mean.expand(shape[0] - len(weight), *mean.shape)])


def load_mapped(source: ModelSource, dtype: str) -> PreTrainedModel:
    """Open a model on the host, for a caller that reads its weights one at a time and casts them to `dtype`.

    A plain checkpoint is memory-mapped in the dtype of its files, so that it takes no memory of its own.
    """
    if not (source.adapter_base or quantised.method_of(source.folder)):
        stored = {tensor.dtype for tensor in stored_tensors(source.folder, source.name).values()}
        floats = {_FLOATS[name] for name in stored if name in _FLOATS}
        dtype = floats.pop() if len(floats) == 1 else dtype
    return load_network(source, "cpu", dtype)


def load_sharded(source: ModelSource, device: str, dtype: str) -> PreTrainedModel:
    """Load a model, and shard its decoder layers across the ranks.

    A plain checkpoint is memory-mapped in its own dtype, so each rank copies only its own rows.
    """
    net = load_network(source, "cpu", dtype if source.adapter_base or quantised.method_of(source.folder) else "auto")
    return shard(net, device, getattr(torch, dtype))


def has_tokenizer(source: ModelSource) -> bool:
    """Whether the model, or the base of an adapter, was saved with a tokenizer."""
    folders = (source.folder, source.config_folder)
    return any(any(folder.glob(pattern)) for folder in folders for pattern in ["tokenizer*", *VOCABULARIES])


def load_codec(source: ModelSource, chat: bool) -> Codec:
    """Load the model's tokenizer, check that it fits the model, and wrap it in a `Codec`."""
    from transformers import AutoTokenizer

    owner = source if any(source.folder.glob("tokenizer*")) else source.adapter_base or source
    fix = "Save the model's own tokenizer into its folder with tokenizer.save_pretrained()."
    rows = load_config(source).get_text_config().vocab_size
    try:
        tokenizer = AutoTokenizer.from_pretrained(owner.folder, trust_remote_code=False)
    except Exception as error:  # tokenizers raises a bare Exception for a file that it can't parse.
        raise InputError(f"{source.name} has no tokenizer that loads. {fix}") from error
    if owner is not source and (template := source.folder / "chat_template.jinja").exists():
        tokenizer.chat_template = template.read_text(encoding="utf-8")
    if not tokenizer.chat_template:  # Older multimodal checkpoints keep it for their processor alone.
        tokenizer.chat_template = read_settings(owner.folder / "chat_template.json").get("chat_template")
    codec = Codec(tokenizer, chat, rows, load_generation_config(source).eos_token_id)
    # Added tokens don't count until a text uses one: some published tokenizers have ones that their text models lack.
    if tokenizer.vocab_size > rows or codec.decode(codec.encode("the")[len(codec.start) :]).strip() != "the":
        raise InputError(f"The tokenizer of {source.name} ({len(tokenizer)} tokens) doesn't fit it ({rows}). {fix}")
    if chat and not tokenizer.chat_template:
        raise InputError(f"{source.name} has no chat template. Leave out --chat-template, or use an instruct model.")
    if chat:
        codec.check_template()
    return codec
