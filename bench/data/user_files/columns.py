"""Works out the role of each column in a row of a user's file, and extracts the prompt, the answer and the options."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bench.common.errors import InputError
from bench.data.user_files.chats import Turn, is_parts, read_content, read_history, read_turns
from bench.data.user_files.choices import LISTS, Options, find_options
from bench.data.user_files.json_files import is_chat, parse_nested
from bench.data.user_files.rows import filled, required_text, text_of

# The usual names of each role's column. A row that fills two names of one role is an error.
PROMPTS = ("prompt", "question", "instruction", "query", "problem", "prompts", "questions")
ANSWERS = ("answer", "output", "completion", "response", "target", "answers")
TEXTS = ("text", "content", "document")
CHATS = ("messages", "conversations", "conversation")

# Fallback names, used if a row has none of the names above. The first that a row has is used.
OTHER_PROMPTS = ("input", "inputs", "question_text", "question_stem", "stem", "user_message", "hypothesis")
OTHER_TEXTS = (
    *("sentence", "review", "tweet", "body", "article", "passage", "paragraph", "goal", "ctx", "sentence2"),
    "user",  # This is last because, beside any of the other columns, it names the author.
)
OTHER_ANSWERS = (
    *("answerkey", "answer_key", "correct_answer", "correct_answers", "correct_option", "correct_choice"),
    *("answer_index", "answer_idx", "correct_index", "cop", "expected_answer", "expected_output", "expected", "ideal"),
    *("ground_truth", "gold_answer", "reference_answer", "outputs", "targets", "reply", "assistant", "chosen"),
    *("label_text", "label_name", "label", "labels", "gold_label", "gold", "class", "sentiment", "intent"),
    *("summary", "highlights", "translation"),
)
REFERENCE_ANSWERS = (
    "expected_answer",
    "expected_output",
    "expected",
    "ideal",
    "ground_truth",
    "gold_answer",
    "reference_answer",
)
"""Names of a reference answer's column. A file that has one often keeps some model's reply in `answer` or `output`."""
# These columns are read as the answer only if the row has a prompt. Beside plain text they describe the text.
REPLIES = ("correct", "solution", "reference", "references")

# Every one of these columns that a row has is shown to the model.
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "developer", "instructions")
CONTEXTS = (
    *("context", "passage", *TEXTS, "contexts", "passages", "documents", "doc", "docs", "article", "paragraph"),
    *("paragraphs", "story", "background", "premise", "sentence1", "sentence", "review", "body", "evidence"),
    *("support", "abstract", "excerpt", "snippet", "scenario", "transcript", "dialogue", "table", "knowledge"),
    *("facts", "source_text", "reference_text", "document_text", "retrieved_context", "retrieved_contexts"),
)
INPUTS = ("input", "inputs", "input_text", "user_input")
HISTORIES = ("history", "chat_history")
TOOLS = ("tools", "functions")

KNOWN = frozenset(
    (*PROMPTS, *ANSWERS, *CHATS, *OTHER_PROMPTS, *OTHER_TEXTS, *OTHER_ANSWERS, *SYSTEMS, *CONTEXTS, *INPUTS, *LISTS)
)
PLAIN = "plain text"
UNANSWERED = "a question with no answer, so as plain text"


@dataclass
class RowTexts:
    """The texts extracted from one row. A multiple-choice answer is not yet converted to a letter."""

    where: str
    turns: list[Turn] = field(default_factory=list)
    """The turns before the answer, without the options."""
    chat: bool = False
    options: Options | None = None
    answers: list[str] = field(default_factory=list)
    """The accepted answers. Any one of them is right."""
    answer_column: str = ""
    roles: dict[str, str] = field(default_factory=dict)
    """The role that each column was read as, in words for the user."""
    ignored_fields: set[str] = field(default_factory=set)
    """The fields of the row's chat messages that were not used."""


def read_texts(row: Mapping[str, Any], where: str) -> RowTexts:
    """Extract a row's turns, answers and options. `where` locates the row in error messages."""
    for name in TOOLS:
        if isinstance(tools := parse_nested(row.get(name)), list | dict) and tools:
            raise InputError(
                f"{where}: {name!r} can't be shown to the model. Describe them in a system prompt, or remove them."
            )
    if (
        isinstance(nested := row.get("question"), dict) and "stem" in nested
    ):  # The original files of ARC and OpenBookQA do this.
        row = {**row, "question": nested["stem"], "choices": nested.get("choices")}
    texts = RowTexts(where)
    prompt = _only_column(row, PROMPTS, where) or _first_column(row, (*OTHER_PROMPTS, *INPUTS))
    chat = _only_column(row, CHATS, where)
    if chat and not filled(row[chat]) and prompt:  # In a table, every row has the chat column, even if unused.
        chat = None
    chat = chat or next((name for name in (prompt, "chosen") if name and is_chat(parse_nested(row.get(name)))), None)
    others = (name for name in (*OTHER_ANSWERS, *(REPLIES if prompt else ())) if filled(row.get(name)))
    answer = _only_column(row, ANSWERS, where) or next(others, None)
    rival = next(
        (name for name in REFERENCE_ANSWERS if filled(row.get(name)) and row[name] != row.get(answer or "")), None
    )
    if answer in ANSWERS and rival:
        raise InputError(
            f"{where}: both {answer!r} and {rival!r} may hold the right answer. Say which with --columns answer=NAME."
        )
    if chat:
        _read_chat(texts, row, chat, prompt)
    elif main := prompt or _main_text(row, where):
        texts.turns = [{"role": "user", "content": required_text(row[main], main, where)}]
        texts.roles[main] = "the prompt" if answer else UNANSWERED if prompt else PLAIN
    else:
        raise InputError(
            f"{where} has the columns {', '.join(map(repr, row))}. It needs `text` alone, `messages`, or a prompt "
            f"({', '.join(PROMPTS[:4])}) with an answer ({', '.join(ANSWERS[:4])}). "
            "Say which column is which with --columns prompt=NAME,answer=NAME."
        )
    if answer and not texts.answers:
        _read_answer(texts, row[answer], answer)
    if not texts.turns or texts.turns[-1]["role"] != "user":
        raise InputError(
            f"{where}: a chat must end with a user's turn and the assistant's answer. Add what is missing."
        )
    texts.options = find_options(row, texts.answers, where)
    texts.roles.update(dict.fromkeys(texts.options.columns if texts.options else (), "options"))
    _add_context_columns(texts, row)
    return texts


def text_repeats_row(row: Mapping[str, Any]) -> bool:
    """Whether the `text` column only repeats the prompt and the answer in a training template, as Alpaca's does."""
    text, prompt, answer = (row.get(_first_column(row, names) or "") for names in (["text"], PROMPTS, ANSWERS))
    if not (isinstance(text, str) and isinstance(prompt, str) and isinstance(answer, str)):
        return False
    before, found, after = text.rpartition(answer.strip() or "\0")
    return bool(found and prompt.strip() in before and not re.sub(r"<[^<>]*>", "", after).strip())


def _main_text(row: Mapping[str, Any], where: str) -> str | None:
    return _only_column(row, TEXTS[:2], where) or _first_column(row, (*TEXTS, *OTHER_TEXTS))


def _read_chat(texts: RowTexts, row: Mapping[str, Any], chat: str, prompt: str | None) -> None:
    texts.chat, texts.roles[chat] = True, "a chat"
    texts.turns = read_turns(row[chat], chat, texts.where, texts.ignored_fields)
    if prompt and prompt != chat and isinstance(row[prompt], str) and not _holds(texts.turns, row[prompt]):
        if [turn["role"] for turn in texts.turns] != ["assistant"]:
            raise InputError(
                f"{texts.where}: {prompt!r} holds text that is not in {chat!r}. "
                "Put it into a message, or remove that column."
            )
        texts.turns.insert(0, {"role": "user", "content": row[prompt]})
        texts.roles[prompt] = "the prompt"
    _take_last_turn(texts, chat)


def _take_last_turn(texts: RowTexts, column: str) -> None:
    if texts.turns and texts.turns[-1]["role"] == "assistant":
        texts.answers, texts.answer_column = [texts.turns.pop()["content"]], column


def _read_answer(texts: RowTexts, value: Any, name: str) -> None:
    texts.roles[name], texts.answer_column = "the answer", name
    if is_chat(spelled := parse_nested(value)):
        turns = read_turns(spelled, name, texts.where, texts.ignored_fields)
        texts.chat, texts.turns = True, turns if turns[: len(texts.turns)] == texts.turns else [*texts.turns, *turns]
        _take_last_turn(texts, name)
        return
    if is_parts(spelled):
        value = read_content(spelled, name, texts.where)
    elif name.endswith("s"):  # Under `answer`, a cell such as [1, 2] may be the very text that is wanted.
        value = spelled
    if isinstance(value, dict) and "text" in value:
        value = value["text"]
    elif isinstance(value, dict) and isinstance(value.get("aliases"), list):
        value = [value.get("value"), *value["aliases"]]
    listed = value if isinstance(value, list) else [value]
    given = (text_of(one.get("text", one) if isinstance(one, dict) else one, name, texts.where) for one in listed)
    texts.answers = list(dict.fromkeys(text for text in given if text.strip()))
    required_text("".join(texts.answers), name, texts.where)


def _add_context_columns(texts: RowTexts, row: Mapping[str, Any]) -> None:
    """Add the row's system prompt, context, input and history columns to its turns."""

    def passages(names: Sequence[str], role: str) -> list[str]:
        found = []
        for name in names:
            if name in row and name not in texts.roles:
                text = _passage(row[name], name, texts.where)
                if not (texts.chat and text.strip() and _repeats_chat(texts, text, role)):
                    texts.roles[name] = role
                    found += [text] if text.strip() else []
        return found

    systems = [{"role": "system", "content": text} for text in passages(SYSTEMS, "the system prompt")]
    histories = [name for name in HISTORIES if isinstance(parse_nested(row.get(name)), list)]
    before = passages([name for name in (*CONTEXTS, *HISTORIES) if name not in histories], "context, before the prompt")
    after = passages(INPUTS, "input, after the prompt")
    first = next(turn for turn in texts.turns if turn["role"] == "user")
    first["content"] = "\n\n".join([*before, first["content"]])
    texts.turns[-1]["content"] = "\n\n".join([texts.turns[-1]["content"], *after])
    for name in histories:
        earlier = read_history(row[name], name, texts.where, texts.ignored_fields)
        texts.roles[name] = "earlier turns"
        texts.turns, texts.chat = [*earlier, *texts.turns], texts.chat or bool(earlier)
    if systems and texts.chat and texts.turns[0]["role"] == "system":  # Many templates take only one system turn.
        texts.turns[0]["content"] = "\n\n".join(turn["content"] for turn in [*systems, texts.turns[0]])
    else:
        texts.turns[:0] = systems


def _repeats_chat(texts: RowTexts, text: str, role: str) -> bool:
    """Whether a column's text only repeats one of the chat's turns, or the whole chat in a template."""
    if role == "the system prompt":
        return _holds([turn for turn in texts.turns if turn["role"] == "system"], text)
    said = [*(turn["content"] for turn in texts.turns), *texts.answers]
    return _holds(texts.turns, text) or (bool(texts.answers) and all(one.strip() in text for one in said))


def _holds(turns: Sequence[Turn], text: str) -> bool:
    return not text.strip() or any(text.strip() in turn["content"] for turn in turns)


def _passage(value: Any, name: str, where: str) -> str:
    """Flatten a cell into text, joining a list of passages or the fields of an object such as a title and a body."""
    if is_parts(value):
        return read_content(value, name, where)
    if isinstance(value, list):
        return "\n\n".join(filter(str.strip, (_passage(inner, name, where) for inner in value)))
    if isinstance(value, dict):
        return "\n".join(f"{key}: {_passage(inner, name, where)}" for key, inner in value.items() if filled(inner))
    return text_of(value, name, where)


def _only_column(row: Mapping[str, Any], names: Sequence[str], where: str) -> str | None:
    """Return the one column of `names` that the row uses, or None. It is an error if two of them are filled."""
    found = [name for name in names if name in row]
    found = [name for name in found if filled(row[name])] or found[:1]
    if len(found) > 1:
        raise InputError(
            f"{where}: {found[0]!r} and {found[1]!r} mean the same here. Choose one with --columns {names[0]}=NAME."
        )
    return found[0] if found else None


def _first_column(row: Mapping[str, Any], names: Sequence[str]) -> str | None:
    return next((name for name in names if name in row), None)
