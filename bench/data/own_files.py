"""A user's own queries or evaluation items: plain text, prompts with answers, or chats."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bench.data.samples import Sample, conversation
from bench.data.tables import parse_json, read_records
from bench.errors import InputError

PROMPTS = ("prompt", "question", "instruction", "query", "problem", "prompts", "questions")
ANSWERS = ("answer", "output", "completion", "response", "target", "answers")
CONTEXTS = ("context", "passage")
SYSTEMS = ("system", "system_prompt")
TEXTS = ("text", "content", "document")
CHATS = ("messages", "conversations", "conversation")
CHOICES = ("choices", "options")
KNOWN = {*PROMPTS, *ANSWERS, *TEXTS, *CHATS, "input"}
ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}

Record = Mapping[str, Any]


def read_samples(path: Path) -> list[Sample]:
    """One sample for each row, in the file's order. Blank rows are skipped."""
    samples = []
    for where, record in read_records(Path(path), KNOWN):
        if any(value not in (None, "") for value in record.values()):
            samples.append(_sample(record, where))
            if bool(samples[-1].prompt) != bool(samples[0].prompt):
                raise InputError(
                    f"{where}: the file mixes rows that have a prompt and an answer with rows that have only one text. "
                    "Complete the rows, or split the file."
                )
    if not samples:
        raise InputError(f"{path} holds no samples. Add rows with `text`, `question` and `answer`, or `messages`.")
    return samples


def _sample(record: Record, where: str) -> Sample:
    if chat := _column(record, CHATS, where):
        return _chat(record[chat], where)
    if choices := _column(record, CHOICES, where):
        raise InputError(
            f"{where}: {choices!r} is not read. Put the choices into the question, and remove that column."
        )
    prompt = _column(record, PROMPTS, where) or _column(record, ["input"], where)
    answer = _column(record, ANSWERS, where)
    if answer is None:
        text = _column(record, TEXTS, where)
        if text and not prompt:
            return Sample("", _filled(record, text, where))
        # Beside other columns, one of them may well be the answer under a name that we don't know.
        if prompt and record.keys() <= {prompt, "id", "index"}:
            question = _filled(record, prompt, where)
            return Sample("", question, question)
    elif prompt := prompt or _column(record, TEXTS, where):
        return _pair(record, prompt, answer, where)
    raise InputError(
        f"{where} has the columns {', '.join(map(repr, record))}. It needs `text` alone, `messages`, or a prompt "
        f"({', '.join(PROMPTS[:4])}) with an answer ({', '.join(ANSWERS[:4])}). Rename or remove columns to match."
    )


def _pair(record: Record, prompt: str, answer: str, where: str) -> Sample:
    def optional(names: Sequence[str]) -> list[str]:
        return [text for name in names if name != prompt and (text := _text(record, name, where)).strip()]

    question = "\n\n".join([*optional(CONTEXTS), _filled(record, prompt, where), *optional(["input"])])
    system = optional(SYSTEMS)
    turns = [*({"role": "system", "content": text} for text in system), {"role": "user", "content": question}]
    return Sample("\n\n".join([*system, question]), _filled(record, answer, where), question, tuple(turns))


def _chat(messages: Any, where: str) -> Sample:
    if isinstance(messages, str):
        messages = parse_json(messages, f"{where}: the cell of messages")
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise InputError(f'{where}: messages must be a list like [{{"role": "user", "content": "..."}}, ...].')
    turns = []
    for message in messages:
        role = _text(message, "role" if "role" in message else "from", where).strip().lower()
        if role not in ROLES:
            raise InputError(f"{where}: a message has the role {role!r}. Use system, user or assistant.")
        content = "value" if "value" in message else "content"
        if role != "system" or _text(message, content, where).strip():
            turns.append({"role": ROLES[role], "content": _filled(message, content, where)})
    if [turn["role"] for turn in turns[-2:]] != ["user", "assistant"]:
        raise InputError(
            f"{where}: a chat must end with a user's turn and the assistant's answer. Add what is missing."
        )
    return conversation(turns[:-1], turns[-1]["content"])


def _column(record: Record, names: Sequence[str], where: str) -> str | None:
    found = [name for name in names if name in record]
    if len(found) > 1:
        raise InputError(f"{where}: {found[0]!r} and {found[1]!r} mean the same here. Remove or rename one.")
    return found[0] if found else None


def _text(record: Record, name: str, where: str) -> str:
    value = record.get(name)
    if isinstance(value, list | dict):
        raise InputError(f"{where}: {name!r} holds a list or an object. Give it one text.")
    text = str(value).lower() if isinstance(value, bool) else value or ""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{where}: {name!r} holds half of an escaped character pair. Remove or complete it."
        ) from error
    return text


def _filled(record: Record, name: str, where: str) -> str:
    text = _text(record, name, where)
    if not text.strip():
        raise InputError(f"{where}: {name!r} is empty. Fill it in, or remove the row.")
    return text
