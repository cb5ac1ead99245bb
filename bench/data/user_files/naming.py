"""Implements `--columns`, which maps a file's own column names to roles such as prompt and answer."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from bench.common.errors import InputError, unknown_name
from bench.data.user_files.choices import LISTS, ONE_OPTION, WRONG_ANSWERS
from bench.data.user_files.columns import (
    ANSWERS,
    CHATS,
    CONTEXTS,
    HISTORIES,
    INPUTS,
    KNOWN,
    OTHER_ANSWERS,
    OTHER_PROMPTS,
    PROMPTS,
    REPLIES,
    SYSTEMS,
    TEXTS,
)
from bench.data.user_files.headers import Expected
from bench.data.user_files.rows import Located, normalise_name
from bench.data.user_files.tables import CACHED_FILES, file_version, read_table

IGNORE = "ignore"
ROLES = (
    *("prompt", "answer", "system", "history", "context", "input", "options", "chat", "text"),
    *("chosen", "rejected", IGNORE),
)
"""The roles that error messages list. Any other known column name works as a role too, such as `label` or `A`."""
_ALL_ANSWERS = (*ANSWERS, *OTHER_ANSWERS, *REPLIES)
_ALL_PROMPTS = (*PROMPTS, *(name for name in OTHER_PROMPTS if name not in INPUTS))
_JOINED = (*SYSTEMS, *(name for name in CONTEXTS if name != "text"), *INPUTS, *LISTS)
"""The roles that several columns of one file may share."""


def normalise_columns(given: Any) -> str | None:
    """Convert the `columns` setting to `role=NAME,...`. It may be such a text, a list of them, or a mapping."""
    if isinstance(given, Mapping):
        listed = {role: names if isinstance(names, list | tuple) else [names] for role, names in given.items()}
        given = [f"{role}={'' if name is None else name}" for role, names in listed.items() for name in names]
    text = ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given or "")
    return ",".join(f"{role}={name}" for role, name in _pairs(text)) or None


def _pairs(columns: str | None) -> list[tuple[str, str]]:
    """Parse `role=NAME,...` into (role, name) pairs. A name may contain commas, unless `role=` follows the comma."""
    pairs = []
    for piece in re.split(r",(?=\s*[\w-]+\s*=)", columns) if columns else ():
        role, _, name = piece.partition("=")
        role, name = normalise_name(role), re.sub(r"""^(["'])(.*)\1$""", r"\2", name.strip())
        if not name:
            raise InputError(f"Can't read --columns {columns!r}. Write it like prompt=NAME,answer=NAME.")
        if role not in (*ROLES, *KNOWN, *HISTORIES) and not _is_option(role):
            raise InputError(f"In --columns: {unknown_name('role', role, ROLES)}")
        pairs.append((role, name))
    return list(dict.fromkeys(pairs))


class NamedTable(NamedTuple):
    """A user's table after `--columns` has been applied."""

    rows: list[Located]
    """The rows, with each mapped column renamed to its role, and other columns for the same role removed."""
    original: list[dict[str, Any]]
    """The same rows before renaming."""
    sources: dict[str, list[str]]
    """For each column of `rows`, the file's columns that it came from."""
    notes: list[str]

    def by_original_name(self, roles: Mapping[str, str]) -> dict[str, str]:
        """Rekey `roles` by the file's own column names."""
        return {own: role for name, role in roles.items() for own in self.sources.get(name, [name])}


def read_named_table(path: Path, columns: str | None, roles: tuple[str, ...] = ("prompt", "answer")) -> NamedTable:
    """Read a table and rename its columns as `columns` says. Names that the table lacks are ignored.

    `roles` are the roles that an error message suggests if the table has no recognised header. The result is
    cached until the file changes, so don't modify it.
    """
    return _read_named_table(path, file_version(path), columns, roles)


@lru_cache(CACHED_FILES)
def _read_named_table(path: Path, version: str, columns: str | None, roles: tuple[str, ...]) -> NamedTable:
    pairs = [(role, normalise_name(name)) for role, name in _pairs(columns)]
    own = {name for role, name in pairs if role != IGNORE}
    flag = ",".join(f"{role}=NAME" for role in roles)
    fix = f"Say which column is which with --columns {flag}, or give the table a header such as `{','.join(roles)}`."
    located, notes = read_table(path, Expected({*KNOWN, *roles, *own}, fix, own))
    original = [row for _, row in located]
    present = {name: None for row in original for name in row}
    pairs = [(role, name) for role, name in pairs if name in present]
    if not pairs:
        return NamedTable(located, original, {name: [name] for name in present}, notes)
    sources = _sources(path, present, pairs)
    return NamedTable([(where, _renamed(row, sources)) for where, row in located], original, sources, notes)


def check_columns(columns: str | None, files: Collection[Path]) -> None:
    """Raise `InputError` if `--columns` names a column that none of the run's files has."""
    missing = {normalise_name(name): name for _, name in _pairs(columns)}
    if missing and not files:
        raise InputError("--columns names the columns of your own file. Give one with --queries or --eval-data.")
    headers = []
    for path in files:
        if missing:
            present = {name: None for row in read_named_table(path, columns).original for name in row}
            missing = {key: name for key, name in missing.items() if key not in present}
            headers.append(f"{path.name} has {', '.join(map(repr, present))[:300]}")
    if missing:
        raise InputError(
            f"--columns names {next(iter(missing.values()))!r}, which is no column: {'; '.join(headers)}. "
            "Correct the name. To give one role several names, repeat the role."
        )


def _sources(path: Path, present: Collection[str], pairs: list[tuple[str, str]]) -> dict[str, list[str]]:
    """Map each column of the renamed table to the file's columns that it is taken from."""
    named: dict[str, list[str]] = {}
    for role, name in pairs:
        if any(other == name and other_role != role for other_role, other in pairs):
            raise InputError(f"--columns gives the column {name!r} of {path.name} two roles. Keep one.")
        named.setdefault("messages" if role == "chat" else role, []).append(name)
    named.pop(IGNORE, None)
    for role, names in named.items():
        if len(names) > 1 and role not in _JOINED:
            raise InputError(
                f"{path.name} has both {names[0]!r} and {names[1]!r}, which --columns each names as the {role}. "
                "Name one of them, or rename the other in the file."
            )
    taken = {name for _, name in pairs}
    others = [name for name in present if name not in taken and not any(_has_same_role(name, role) for role in named)]
    # A known column keeps its name, which affects parsing: `answers` holds a list, and `label` counts from 0.
    (answer,) = named.get("answer", [""])
    if answer in (*ANSWERS, *OTHER_ANSWERS) and answer not in named:
        named[answer] = named.pop("answer")
    return {**named, **{name: [name] for name in others}}


def _has_same_role(name: str, role: str) -> bool:
    """Whether a column with this name would be read in place of the one that was named for the role."""
    if role == "text":
        return name in (*TEXTS, *_ALL_PROMPTS, *INPUTS, *CHATS, *_ALL_ANSWERS)
    if role in _ALL_PROMPTS:
        return name in (*_ALL_PROMPTS, *CHATS)
    if role in LISTS:
        return name in LISTS or _is_option(name)
    if role in _ALL_ANSWERS:
        return name in _ALL_ANSWERS
    return name == role or (role in CHATS and name in CHATS) or (_is_option(role) and name in LISTS)


def _is_option(name: str) -> bool:
    return bool(ONE_OPTION.fullmatch(re.sub(r"[().:]", "", name)) or WRONG_ANSWERS.fullmatch(name))


def _renamed(row: Mapping[str, Any], sources: Mapping[str, list[str]]) -> dict[str, Any]:
    return {
        role: row[names[0]] if len(names) == 1 else [row.get(name) for name in names]
        for role, names in sources.items()
        if any(name in row for name in names)
    }
