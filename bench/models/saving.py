"""Saves a model and its tokenizer, and checks that transformers loads them back unchanged."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from bench.common.errors import InputError
from bench.models.codec import Codec, TemplateRefusal
from bench.models.loading.checkpoint import read_settings
from bench.models.loading.networks import auto_class

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TEXTS = ("Hello, world!", "  Two spaces,\ta tab\n\nand 1234567 digits. ", "It's naïve: 你好, สวัสดี.")
_CHAT = ({"role": "user", "content": _TEXTS[0]},)


class LoadsDifferently(InputError):
    """A saved model or tokenizer is different when transformers loads it back."""


def save_network(net: PreTrainedModel, folder: Path) -> None:
    """Save the weights and the configuration, and check that the loaded model has the very same weights."""
    from transformers import GenerationConfig

    # save_pretrained() refuses settings that many checkpoints hold, such as a temperature without do_sample.
    generation, net.generation_config = net.generation_config, GenerationConfig()
    try:
        net.save_pretrained(folder)
    finally:
        net.generation_config = generation
    generation.to_json_file(folder / "generation_config.json")

    loaded = auto_class(net.config).from_pretrained(folder, trust_remote_code=False)
    saved, found = (dict(model.named_parameters(remove_duplicate=False)) for model in (net, loaded))
    for name in sorted(saved.keys() | found.keys()):
        if name not in saved or name not in found or not torch.equal(saved[name].cpu(), found[name]):
            raise LoadsDifferently(f"transformers loads another {name} than was saved. Try another release of it.")


def save_tokenizer(codec: Codec, folder: Path) -> None:
    """Save a tokenizer from which `AutoTokenizer` gives the codec's tokens.

    Save the model's config.json first, since it takes part in choosing the tokenizer's class.
    """
    codec.standalone().save_pretrained(folder)
    if _loads_as(codec, folder):
        return
    # Some classes, such as GPT-NeoX's, rebuild parts of tokenizer.json as they load, and so lose a start token.
    # The generic class takes that file as it is.
    file = folder / "tokenizer_config.json"
    settings = {**read_settings(file), "tokenizer_class": "PreTrainedTokenizerFast"}
    file.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    if not _loads_as(codec, folder):
        raise LoadsDifferently(
            f"transformers loads the saved {type(codec.tokenizer).__name__} as a tokenizer that gives other tokens. "
            "Try another release of it."
        )


def _loads_as(codec: Codec, folder: Path) -> bool:
    """Whether the tokenizer in `folder` has the codec's vocabulary, and writes texts and chats in the same tokens."""
    from transformers import AutoTokenizer

    def tokens(writer: Codec) -> list[list[int]]:
        texts = list(_TEXTS)
        with suppress(TemplateRefusal):
            texts += [writer.render(_CHAT)] if codec.chat else []
        return [writer.encode(text) for text in texts]

    loaded = Codec(AutoTokenizer.from_pretrained(folder, trust_remote_code=False), codec.chat)
    return codec.tokenizer.get_vocab().items() <= loaded.tokenizer.get_vocab().items() and tokens(loaded) == tokens(
        codec
    )
