"""`Sample`: one prompt with its answer, or one plain text, as used for queries, calibration and evaluation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

Render = Callable[[Sequence[Mapping[str, str]]], str]
"""A function that applies a chat template to some turns, up to where the assistant's answer starts."""


class ChatTemplate(Protocol):
    """The methods of `Codec` that apply a chat template."""

    def render(self, messages: Sequence[Mapping[str, str]]) -> str: ...

    def render_answer(self, messages: Sequence[Mapping[str, str]], answer: str) -> tuple[str, str]: ...


@dataclass(frozen=True)
class Sample:
    """A prompt with its answer. For plain text, the prompt is empty and the answer is the whole text."""

    prompt: str
    """What comes before the answer when no chat template is used. Empty for plain text."""
    answer: str
    question: str = ""
    """The question itself, without the instructions and headings that the prompt adds to it."""
    messages: tuple[dict[str, str], ...] = field(default=(), hash=False)
    """The chat turns before the answer. If there are none, the prompt is the user's one turn."""

    def context(self, render: Render | None = None) -> str:
        """Return the text to generate an answer from, through any chat template. It is empty for plain text."""
        if render is None or not self.prompt:
            return self.prompt
        return render(self._turns)

    def texts(self, chat: ChatTemplate | None = None) -> tuple[str, str]:
        """Return the (context, answer) texts that are trained on and scored, through the chat template if given."""
        if chat and self.prompt:
            return chat.render_answer(self._turns, self.answer)
        if chat and self.messages:  # A chat with no answer is treated as plain text.
            return "", chat.render(self.messages)
        return self.prompt, self.completion()

    def completion(self) -> str:
        """Return the answer, with a leading space if no white space would otherwise separate it from the prompt."""
        touching = self.prompt[-1:].strip() and self.answer[:1].strip()
        return f" {self.answer}" if touching else self.answer

    @property
    def _turns(self) -> tuple[dict[str, str], ...]:
        return self.messages or ({"role": "user", "content": self.prompt},)


def conversation(turns: Sequence[dict[str, str]], answer: str) -> Sample:
    """Build a sample from chat turns and the assistant's answer. Its plain prompt is a transcript of the turns."""
    transcript = "".join(f"{turn['role'].capitalize()}: {turn['content']}\n" for turn in turns)
    question = next((turn["content"] for turn in reversed(turns) if turn["role"] == "user"), "")
    return Sample(f"{transcript}Assistant:", answer, question, tuple(turns))
