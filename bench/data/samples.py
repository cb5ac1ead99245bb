"""One example of text, as queries, calibration and a user's own evaluation see it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

Render = Callable[[Sequence[Mapping[str, str]]], str]
"""A chat template: the text of some turns, up to where the answer starts."""


class ChatTemplate(Protocol):
    """The part of `Codec` that writes chats."""

    def render(self, messages: Sequence[Mapping[str, str]]) -> str: ...

    def render_answer(self, messages: Sequence[Mapping[str, str]], answer: str) -> tuple[str, str]: ...


@dataclass(frozen=True)
class Sample:
    prompt: str
    """What comes before the answer when no chat template is used. Empty for plain text."""
    answer: str
    question: str = ""
    """The prompt without its template."""
    messages: tuple[dict[str, str], ...] = field(default=(), hash=False)
    """The chat turns before the answer. If there are none, the prompt is the user's one turn."""

    def context(self, render: Render | None = None) -> str:
        """The text from which an answer is generated. Plain text has none, with or without a chat template."""
        if render is None or not self.prompt:
            return self.prompt
        return render(self._turns)

    def texts(self, chat: ChatTemplate | None = None) -> tuple[str, str]:
        """The text before the answer, and the answer's own, as they are trained on and scored."""
        if chat and self.prompt:
            return chat.render_answer(self._turns, self.answer)
        if chat and self.messages:  # A chat that awaits its answer is all text.
            return "", chat.render(self.messages)
        return self.prompt, self.completion()

    def completion(self) -> str:
        """The answer without a chat template, after a space if it would otherwise touch the prompt."""
        touching = self.prompt[-1:].strip() and self.answer[:1].strip()
        return f" {self.answer}" if touching else self.answer

    @property
    def _turns(self) -> tuple[dict[str, str], ...]:
        return self.messages or ({"role": "user", "content": self.prompt},)


def conversation(turns: Sequence[dict[str, str]], answer: str) -> Sample:
    """The assistant's answer to some chat turns. With no chat template, the prompt is their transcript."""
    transcript = "".join(f"{turn['role'].capitalize()}: {turn['content']}\n" for turn in turns)
    question = next((turn["content"] for turn in reversed(turns) if turn["role"] == "user"), "")
    return Sample(f"{transcript}Assistant:", answer, question, tuple(turns))
