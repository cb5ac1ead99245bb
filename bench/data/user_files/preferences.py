"""Reads a user's preference pairs (a prompt, a chosen answer and a rejected answer) for alignment."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bench.common.errors import InputError
from bench.data.domains import Preference
from bench.data.user_files.columns import ANSWERS, CHATS, OTHER_ANSWERS, RowTexts, read_texts
from bench.data.user_files.json_files import is_chat, parse_nested
from bench.data.user_files.naming import read_named_table
from bench.data.user_files.notices import announce, describe
from bench.data.user_files.reading import to_user_row
from bench.data.user_files.rows import filled


def read_preferences(path: Path, columns: str | None = None) -> list[Preference]:
    """Read a file of preference pairs. Any system prompt, context and earlier turns are joined into the prompt."""
    table = read_named_table(path, columns, Preference._fields)
    found = []
    roles: dict[str, str] = {}
    for where, row in table.rows:
        chosen, rejected = (_read_answer_column(row, side, where) for side in ("chosen", "rejected"))
        if chosen.turns != rejected.turns:
            raise InputError(f"{where}: `chosen` and `rejected` differ before their last turn. Give both one prompt.")
        turns = to_user_row(chosen).sample.messages
        named = any(turn["role"] == "assistant" for turn in turns)
        texts = (f"{turn['role'].capitalize()}: {turn['content']}" if named else turn["content"] for turn in turns)
        found.append(Preference("\n\n".join(texts), chosen.answers[0], rejected.answers[0]))
        roles |= chosen.roles | {"chosen": "the better answer", "rejected": "the worse answer"}
    announce(path, describe(path, table.original, table.by_original_name(roles), table.notes))
    return found


def _read_answer_column(row: Mapping[str, Any], side: str, where: str) -> RowTexts:
    """Extract a row's texts with the column `side`, which is `chosen` or `rejected`, as the answer."""
    # Beside two whole chats, `messages` is a copy of the better one.
    rivals = (*ANSWERS, *OTHER_ANSWERS, *(CHATS if is_chat(parse_nested(row.get(side))) else ()))
    if filled(row.get(side)):
        rest = {name: value for name, value in row.items() if name not in rivals}
        texts = read_texts({**rest, "chosen": row[side]}, where)
        if texts.answer_column == "chosen" and len(texts.answers) == 1:
            return texts
    raise InputError(
        f"{where} needs a `prompt`, and one answer in each of `chosen` and `rejected`. "
        "If its columns have other names, give --columns prompt=NAME,chosen=NAME,rejected=NAME."
    )
