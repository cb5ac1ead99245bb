"""The one place where text becomes tokens, so that queries, training, scoring and generation agree."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Codec:
    """A tokenizer, and whether prompts go through its chat template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, chat: bool = False) -> None:
        self.tokenizer = tokenizer
        self.chat = chat

    @cached_property
    def start(self) -> list[int]:
        """What the model wants before any text: its BOS, if its tokenizer adds one, and otherwise nothing."""
        bos = self.tokenizer.bos_token_id
        return [bos] if bos is not None and self.tokenizer.encode("a")[:1] == [bos] else []

    def encode(self, text: str) -> list[int]:
        """The tokens of a text that opens a sequence. A BOS that a chat template wrote is not doubled."""
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids if ids[: len(self.start)] == self.start else self.start + ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        """The chat template's text for `messages`, up to where the assistant's answer starts."""
        return str(self.tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True))
