"""Tiny random models for testing a plugin in seconds, with nothing to download.

`save` writes a checkpoint that `bench.run` takes as its `model`. `network` and `tokenizer` return the transformers
objects themselves. `FAMILIES` names the architectures. The weights are random, so these models show whether a plugin
runs, and not how strong it is.
"""

from pathlib import Path
from typing import Any

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from bench.models.batch import Query

VOCAB = 259
LLAMA = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "max_position_embeddings": 2048}
GROUPED = {**LLAMA, "num_key_value_heads": 2}
FAMILIES: dict[str, tuple[Any, dict[str, Any]]] = {
    "llama": (tf.LlamaConfig, {**GROUPED, "tie_word_embeddings": True}),
    "mistral": (tf.MistralConfig, {**GROUPED, "sliding_window": 16}),
    "phi": (tf.PhiConfig, LLAMA),
    "opt": (
        tf.OPTConfig,
        {
            "hidden_size": 32,
            "ffn_dim": 64,
            "num_attention_heads": 4,
            "word_embed_proj_dim": 16,
            "do_layer_norm_before": False,
        },
    ),
    "gpt2": (tf.GPT2Config, {"n_embd": 32, "n_head": 4, "n_positions": 2048}),
    "gpt_neox": (tf.GPTNeoXConfig, LLAMA),
    "qwen2": (tf.Qwen2Config, GROUPED),
    "gemma2": (tf.Gemma2Config, {**GROUPED, "head_dim": 8, "sliding_window": 16, "final_logit_softcapping": 2.0}),
}
CHAT = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)


def tokenizer(adds_bos: bool = True, padding_side: str = "right") -> tf.PreTrainedTokenizerFast:
    """Return the tiny models' tokenizer, which has a chat template and one token for each byte.

    The ids 0, 1 and 2 are padding, BOS and EOS, so there are `VOCAB` tokens in all.
    """
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT, padding_side=padding_side, **special)


def network(family: str = "llama", layers: int = 3, seed: int = 0, **overrides: Any) -> tf.PreTrainedModel:
    """Return a frozen transformers causal LM of one of the `FAMILIES`, 32 wide, with random weights from `seed`.

    `overrides` set fields of the family's config, such as `hidden_size=64`. Norms and biases are random too, so that a
    test notices when one is skipped.
    """
    config_class, shape = FAMILIES[family]
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = config_class(**{"vocab_size": VOCAB, "num_hidden_layers": layers, **ids, **shape, **overrides})
    net = tf.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in net.named_parameters():
        is_scale = weight.ndim == 1 and name.endswith("weight") and family != "gemma2"
        weight.normal_(float(is_scale), 0.15, generator=generator)
    return net


def save(folder: Path, family: str = "llama", **options: Any) -> Path:
    """Save a tiny model and its tokenizer as a checkpoint in `folder`, and return the folder.

    `options` are those of `network`, such as `layers=6`.
    """
    network(family, **options).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def queries(count: int = 64, seed: int = 0, longest: int = 24) -> list[Query]:
    """Return `count` queries of a BOS and fewer than `longest` random tokens. Each answer starts at position 2."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, longest, (count,), generator=generator).tolist()
    return [Query((1, *torch.randint(3, VOCAB, (n,), generator=generator).tolist()), answer=2) for n in lengths]


class Data:
    """Random calibration data, for building the `bench.Context` that a defense's `protect` takes."""

    def samples(self, count: int) -> list[Query]:
        return queries(min(count, 8), seed=1)

    def prose(self, tokens: int) -> list[Query]:
        return queries(8, seed=2)
