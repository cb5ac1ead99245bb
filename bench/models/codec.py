"""The one place where text becomes tokens, so that queries, training, scoring and generation agree."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from bench.common.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Messages = Sequence[Mapping[str, str]]

TODAY = datetime(2024, 7, 26)
"""What a template that prints the date is told, so that prompts are the same on every day. Llama 3's own default."""
# transformers passes a template only plain data, so its clock is replaced by a macro. The last newline is not output.
_STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{% set told = namespace(text=format) %}{% for code in today_by_code %}"
    "{% set told.text = told.text.replace(code, today_by_code[code]) %}{% endfor %}{{ told.text }}{% endmacro %}\n"
)
_MARK = "Zq7xMarkx7qZ"
_ASKED = {"role": "user", "content": "Why?"}


class TemplateRefusal(InputError):
    """The chat template raises an error for some turns, or leaves one of them out."""


class Codec:
    """A tokenizer, and whether prompts go through its chat template."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        chat: bool = False,
        rows: int | None = None,
        eos: int | Sequence[int] | None = None,
    ) -> None:
        """`rows` is how many tokens the model has embeddings for, and `eos` its generation config's."""
        self.tokenizer = tokenizer
        self.chat = chat
        self.insists = False
        """Whether `start` is a copy's own choice, and so opens even a chat whose template lacks it."""
        self._rows = rows
        self._eos = {tokenizer.eos_token_id, *(eos if isinstance(eos, Sequence) else [eos])}

    @cached_property
    def start(self) -> list[int]:
        """What the model wants before any text: its BOS, if its tokenizer adds one, and otherwise nothing."""
        bos = self.tokenizer.bos_token_id
        return [bos] if bos is not None and self.tokenizer.encode("a")[:1] == [bos] else []

    @cached_property
    def possible_starts(self) -> list[int]:
        """The tokens that a copy may put before every text: the model's own BOS, or else any special token."""
        special = [i for i, token in self.tokenizer.added_tokens_decoder.items() if token.special]
        return self.start or [i for i in sorted(special) if self._rows is None or i < self._rows]

    def starting_with(self, token: int) -> Codec:
        """One that puts `token` before every text, chats too. The text of a prompt stays as it is."""
        codec = copy.copy(self)
        codec.start, codec.insists = [token], True
        return codec

    def standalone(self) -> PreTrainedTokenizerBase:
        """A tokenizer that gives `encode`'s tokens with no help, so that it can be saved."""
        if not self.insists:
            return self.tokenizer
        tokenizer, token = copy.deepcopy(self.tokenizer), self.tokenizer.convert_ids_to_tokens(self.start[0])
        if Codec(tokenizer).start != self.start:
            tokenizer.bos_token, tokenizer.add_bos_token = token, True
        with suppress(TemplateRefusal):
            if known := tokenizer.chat_template:
                chat = self.render([_ASKED])
                # SentencePiece puts a space before the opening of a text, but not after a special token.
                spaced = tokenizer.encode(f"{token} {chat}", add_special_tokens=False) == self.encode(chat)
                lacking = "" if chat.startswith(token) else "{{ bos_token + ' ' }}" if spaced else "{{ bos_token }}"
                # The template still means the old BOS by that name. The newline after a tag is not output.
                first = f"{lacking}{{% set bos_token = {json.dumps(self.tokenizer.bos_token or '')} %}}\n"
                named = isinstance(known, dict)
                tokenizer.chat_template = (
                    {name: first + text for name, text in known.items()} if named else first + known
                )
        return tokenizer

    def encode(self, text: str) -> list[int]:
        """The tokens of a text that opens a sequence. A chat has a BOS only if its template writes one."""
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        is_chat = self.chat and not self.insists and text.startswith(self._openings)
        opened = ids[: len(self.start)] == self.start or is_chat
        return self.known(ids if opened else self.start + ids)

    def known(self, ids: list[int]) -> list[int]:
        """`ids`, if the model has an embedding for each."""
        if self._rows is not None and ids and max(ids) >= self._rows:
            raise InputError(
                f"The token {self.tokenizer.convert_ids_to_tokens(max(ids))!r} is number {max(ids)} in the tokenizer, "
                f"but the model has embeddings for only {self._rows}. Save the model, or its adapter, with the "
                "resized embeddings that it was tuned with, or give it its own tokenizer."
            )
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def render(self, messages: Messages) -> str:
        """The chat template's text for `messages`, up to where the assistant's answer starts."""
        return self._whole(messages, add_generation_prompt=True)

    def render_unfinished(self, messages: Messages) -> str:
        """The same for an answer that the last of `messages` has begun."""
        return self._whole(messages, continue_final_message=True)

    def render_answer(self, messages: Messages, answer: str) -> tuple[str, str]:
        """The finished chat as its template writes it, up to `turn_end`, cut in two where the answer starts.

        The parts need not be `render(messages)` and `answer`. A template may trim an answer, rewrite its reasoning,
        or leave out a thinking tag that it opens for generation.
        """
        prompt, whole = self.render(messages), self._apply([*messages, _answer(answer)])
        before, after = self._around_answer(messages)
        if whole.endswith(after):
            whole = whole.removesuffix(after)
        elif self.turn_end:  # What follows the end of the turn depends on the answer.
            whole = whole.rpartition(self.turn_end)[0] or whole
        context = next((text for text in (prompt, before) if whole.startswith(text)), None)
        if context is None:
            context = self._shared_opening(whole, before)
        return context, whole[len(context) :]

    def render_for_scoring(self, messages: Messages) -> str:
        """The text after which an answer without reasoning is scored, so that it doesn't stand inside a thought."""
        prompt, before = self.render(messages), self._around_answer(messages)[0]
        return prompt if prompt.rstrip() == before.rstrip() else before

    @cached_property
    def turn_end(self) -> str:
        """What the chat template writes to close an answer. Empty if that is only white space."""
        after = self._around_answer([_ASKED])[1]
        added = {i: token.content for i, token in self.tokenizer.added_tokens_decoder.items() if token.content.strip()}
        # Some templates go on, to end the whole chat or to open the next turn.
        for tokens in ([text for i, text in added.items() if i in self._eos], added.values()):
            if ends := [after.index(token) + len(token) for token in tokens if token in after]:
                return after[: min(ends)]
        return after.rstrip()

    @cached_property
    def turn_end_token(self) -> int | None:
        """The special token that closes an answer in a chat, if there is one."""
        special = self.tokenizer.added_tokens_decoder.items() if self.chat else ()
        return next((i for i, token in special if token.special and self.turn_end.endswith(token.content)), None)

    def check_template(self) -> None:
        """Refuse a template that can't write the simplest chat in tokens that the model has."""
        self.encode(self.render([_ASKED]) + self.turn_end)

    @cached_property
    def _openings(self) -> tuple[str, ...]:
        """What the template writes before the first turn's text, by which `encode` knows a chat."""
        found = []
        for role in ("user", "system", "developer", "assistant"):
            with suppress(TemplateRefusal):
                turns = [{"role": role, "content": _MARK}, *([] if role == "user" else [_ASKED])]
                before, marked, _ = self._apply(turns, add_generation_prompt=True).partition(_MARK)
                found += [before] if marked and before.strip() else []
        return tuple(found)

    def _around_answer(self, messages: Messages) -> tuple[str, str]:
        """What the template writes before and after an answer to `messages` that holds no reasoning."""
        before, _, after = self._whole([*messages, _answer(_MARK)]).rpartition(_MARK)
        return before, after

    def _shared_opening(self, text: str, other: str) -> str:
        """The longest opening of both texts that ends between two of `text`'s tokens."""
        ids, shared = self.encode(text), commonprefix([text, other])  # noqa: RUF071  These are no paths.
        while shared and (own := self.encode(shared)) != ids[: len(own)]:
            shared = shared[:-1]
        return shared

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether the template reads a turn's content only as a list of parts, as some multimodal models' do."""

        def shows(content: object) -> bool:
            with suppress(TemplateRefusal):
                return _MARK in self._run_template([{"role": "user", "content": content}])
            return False

        return not shows(_MARK) and shows(_as_parts(_MARK))

    def _whole(self, messages: Messages, **options: bool) -> str:
        text = self._apply(messages, **options)
        for place, turn in enumerate(messages):
            # A template may rewrite a turn, as when it drops earlier reasoning, but not pass over it.
            if turn["content"].strip() not in text:
                marked = [*messages[:place], {**turn, "content": _MARK}, *messages[place + 1 :]]
                if _MARK not in self._apply(marked, **options):
                    raise TemplateRefusal(
                        f"The model's chat template leaves out a {turn['role']} turn, so the model would never see "
                        "it. Move its text into the user's turn, or leave out --chat-template."
                    )
        return text

    def _apply(self, messages: Messages, **options: bool) -> str:
        if self._takes_parts:
            return self._run_template([{**turn, "content": _as_parts(turn["content"])} for turn in messages], **options)
        return self._run_template(messages, **options)

    def _run_template(self, messages: Sequence[Mapping[str, Any]], **options: bool) -> str:
        from jinja2 import TemplateError

        try:
            template, today = self.tokenizer.get_chat_template(), {}
            if "strftime_now" in template:
                codes = re.findall(r"%[-_0^]?[aAbBcCdDeFgGhHIjklmMpPrRSTuUVwWxXyYzZf]", template)
                template, today = _STOPPED_CLOCK + template, {code: TODAY.strftime(code) for code in codes}
            turns = [dict(turn) for turn in messages]
            return str(
                self.tokenizer.apply_chat_template(
                    turns, chat_template=template, tokenize=False, today_by_code=today, **options
                )
            )
        except (TemplateError, ValueError, TypeError, LookupError) as error:
            roles = ", ".join(turn["role"] for turn in messages)
            raise TemplateRefusal(
                f"The model's chat template refuses a chat with the turns {roles} ({error}). Change the turns or the "
                "template, or leave out --chat-template."
            ) from error


def _answer(text: str) -> dict[str, str]:
    return {"role": "assistant", "content": text}


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]
