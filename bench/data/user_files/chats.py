"""Parses chat messages in a user's file, in the OpenAI, trl or ShareGPT format."""

from typing import Any

from bench.common.errors import InputError
from bench.data.user_files.json_files import parse_json, parse_nested
from bench.data.user_files.rows import filled, refuse_repeats, required_text, text_of

Turn = dict[str, str]

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai"), "assistant"),
}
TEXT_PARTS = ("text", "input_text", "output_text")
NOT_TEXT = ("tool_calls", "function_call", "audio", "images")
FIELDS = ("role", "from", "content", "value")


def read_turns(messages: Any, name: str, where: str, ignored: set[str]) -> list[Turn]:
    """Parse a list of messages into `role` and `content` turns. The names of unused fields are added to `ignored`."""
    messages = parse_nested(messages)
    if isinstance(messages, str):
        messages = parse_json(messages, f"{where}: the cell of {name}")
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise InputError(f'{where}: {name} must be a list like [{{"role": "user", "content": "..."}}, ...].')
    turns = []
    for message in messages:
        refuse_repeats(message, FIELDS, where)
        speaker, said = "role" if "role" in message else "from", "value" if "value" in message else "content"
        role = text_of(message.get(speaker), speaker, where).strip().lower()
        if role not in ROLES:
            raise InputError(f"{where}: a message has the role {role!r}. Use system, user or assistant.")
        others = [field for field, value in message.items() if field not in (speaker, said) and filled(value)]
        if refused := [field for field in others if field in NOT_TEXT]:
            raise InputError(
                f"{where}: a message holds {refused[0]!r}, and only text is read. "
                "Write it into the message's content, or remove the row."
            )
        ignored.update(others)
        content = read_content(message.get(said), said, where)
        if ROLES[role] != "system" or content.strip():
            turns.append({"role": ROLES[role], "content": required_text(content, said, where)})
    return turns


def read_history(history: Any, name: str, where: str, ignored: set[str]) -> list[Turn]:
    """Parse a chat history, given as a list of messages or as a list of [question, answer] pairs."""
    pairs = parse_nested(history)
    if isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        roles = ("user", "assistant")
        history = [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    return read_turns(history, name, where, ignored)


def is_parts(value: Any) -> bool:
    """Whether `value` is a message's content in typed parts, such as `[{"type": "text", "text": ...}]`."""
    return isinstance(value, list) and any(isinstance(part, dict) and part.get("type") in TEXT_PARTS for part in value)


def read_content(content: Any, name: str, where: str) -> str:
    """Return a message's content as one text, joining its parts. A part that is not text is an error."""
    if not isinstance(content, list):
        return text_of(content, name, where)
    texts = []
    for part in content:
        if isinstance(part, dict) and (part.get("type") not in (*TEXT_PARTS, None) or "text" not in part):
            raise InputError(
                f"{where}: a message has a part of the type {part.get('type')!r}, and only text is read. "
                "Replace the part with text, or remove the row."
            )
        texts.append(text_of(part["text"] if isinstance(part, dict) else part, name, where))
    return "\n".join(texts)
