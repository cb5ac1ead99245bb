"""One example of text, as queries, calibration and a user's own evaluation see it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from bench.errors import InputError

Render = Callable[[Sequence[Mapping[str, str]]], str]
"""A chat template: the text of some turns, up to where the answer starts."""
_MARK = "Zq7xAnswerx7qZ"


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
        """The text before the answer. Plain text has none, with or without a chat template."""
        if render is None or not self.prompt:
            return self.prompt
        return render(self._turns)

    def completion(self, render: Render | None = None) -> str:
        """The text that follows `context(render)`: the answer, after a space if the two would otherwise touch."""
        if render and self.prompt:
            return self._as_written(render)
        if render and self.messages:  # A chat that awaits its answer is all text.
            return render(self.messages)
        touching = self.prompt[-1:].strip() and self.answer[:1].strip()
        return f" {self.answer}" if touching else self.answer

    @property
    def _turns(self) -> tuple[dict[str, str], ...]:
        return self.messages or ({"role": "user", "content": self.prompt},)

    def _as_written(self, render: Render) -> str:
        """A template may trim an answer, or put text before it that its prompt lacks, such as a space."""
        context = self.context(render)
        with suppress(InputError):  # A template may refuse to open a turn after an answer.
            marked, whole = (render([*self._turns, {"role": "assistant", "content": a}]) for a in (_MARK, self.answer))
            after = marked.partition(_MARK)[2]
            written = whole[len(context) : len(whole) - len(after)]
            if whole == context + written + after and self.answer.strip() in written:
                return written
        return self.answer


def conversation(turns: Sequence[dict[str, str]], answer: str) -> Sample:
    """The assistant's answer to some chat turns. With no chat template, the prompt is their transcript."""
    transcript = "".join(f"{turn['role'].capitalize()}: {turn['content']}\n" for turn in turns)
    question = next((turn["content"] for turn in reversed(turns) if turn["role"] == "user"), "")
    return Sample(f"{transcript}Assistant:", answer, question, tuple(turns))
