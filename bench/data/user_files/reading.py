"""Reads a user's queries or evaluation items as samples: plain text, prompts with answers, multiple choice or chats."""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from bench.common.errors import InputError
from bench.data.samples import Sample, conversation
from bench.data.user_files.choices import Answered, right_letters
from bench.data.user_files.columns import PLAIN, RowTexts, read_texts, text_repeats_row
from bench.data.user_files.naming import read_named_table
from bench.data.user_files.notices import describe
from bench.data.user_files.rows import filled
from bench.data.user_files.tables import CACHED_FILES, file_version


class UserRow(NamedTuple):
    """One row of a user's file, as a sample. `where` locates the row in messages."""

    where: str
    sample: Sample
    answers: tuple[str, ...]
    """All accepted answers. The sample holds the first."""
    options: tuple[str, ...]
    """The letters to choose from, if it is a multiple-choice question."""


class UserFile(NamedTuple):
    """A user's file as samples, with the role that each column was read as."""

    rows: list[UserRow]
    roles: dict[str, str]
    ignored: list[str]
    """The non-empty columns that were not used."""
    notice: str
    """The message that tells the user how the file was read."""


def read_user_file(path: Path, columns: str | None = None) -> UserFile:
    """Read a file's rows as samples. `columns` is the setting that maps the file's column names to roles.

    The result is cached until the file changes, so don't modify it.
    """
    return _read_samples(path, file_version(path), columns)


@lru_cache(CACHED_FILES)
def _read_samples(path: Path, version: str, columns: str | None) -> UserFile:
    table = read_named_table(path, columns)
    located = [(where, row) for where, row in table.rows if any(map(filled, row.values()))]
    notes = list(table.notes)
    if not located:
        raise InputError(f"{path} holds no samples. Add rows with `text`, `question` and `answer`, or `messages`.")
    rows = [row for _, row in located]
    # Decided for the whole file, since a real document may happen to end with its answer.
    if 2 * sum(map(text_repeats_row, rows)) > len(rows):
        located = [(where, {name: row[name] for name in row if name != "text"}) for where, row in located]
        notes.append("'text' only repeats the prompt and the answer.")
    found = [read_texts(row, where) for where, row in located]
    for texts in found:
        if bool(texts.answers) != bool(found[0].answers):
            raise InputError(
                f"{texts.where}: the file mixes rows that have a prompt and an answer with rows that have no answer. "
                "Complete the rows, or split the file."
            )
    notes += _letter_answers(found)
    if any(len(texts.answers) > 1 for texts in found):
        notes.append("Where a row has several right answers, any of them scores, and a query holds the first.")
    if fields := sorted({name for texts in found for name in texts.ignored_fields}):
        notes.append(f"These fields of messages are ignored: {', '.join(map(repr, fields))}.")
    roles = table.by_original_name({name: role for texts in found for name, role in texts.roles.items()})
    held = {name: None for row in rows for name, value in row.items() if filled(value)}
    ignored = [name for name in held if roles.keys().isdisjoint(table.sources[name])]
    if ignored:
        notes.append("To use an ignored column, give it a role, as with --columns context=NAME.")
    original = [row for row in table.original if any(map(filled, row.values()))]
    return UserFile(list(map(to_user_row, found)), roles, ignored, describe(path, original, roles, notes))


def _letter_answers(found: list[RowTexts]) -> list[str]:
    """Replace multiple-choice answers with letters, in place. Return a note on how they were matched."""
    asked = [(texts, texts.options) for texts in found if texts.answers and texts.options and texts.options.texts]
    if not asked:
        return []
    letters, way = right_letters([Answered(p.where, options, p.answer_column, p.answers) for p, options in asked])
    for (texts, _), right in zip(asked, letters, strict=True):
        texts.answers = right
    return [f"An answer names an option by {way}. The model sees lettered options, and answers with a letter."]


def to_user_row(texts: RowTexts) -> UserRow:
    """Build a row's sample from its extracted texts, appending any options to the question."""
    *earlier, last = texts.turns
    question = last["content"]
    turns = [*earlier, {**last, "content": f"{question}\n{texts.options.shown()}"} if texts.options else last]
    text = "\n\n".join(turn["content"] for turn in turns)
    if not texts.answers and texts.chat:
        sample = Sample("", conversation(turns, "").prompt, question, tuple(turns))
    elif not texts.answers:
        sample = Sample("", text, "" if PLAIN in texts.roles.values() else question)
    elif texts.chat:
        sample = conversation(turns, texts.answers[0])
    else:
        sample = Sample(f"{text}\nAnswer:" if texts.options else text, texts.answers[0], question, tuple(turns))
    letters = texts.options.letters if texts.options and texts.answers else ()
    return UserRow(texts.where, sample, tuple(texts.answers), letters)
