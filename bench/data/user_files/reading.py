"""A user's own queries or evaluation items: plain text, prompts with answers, multiple choice, or chats."""

from pathlib import Path
from typing import NamedTuple

from bench.data.samples import Sample, conversation
from bench.data.user_files.choices import Question, right_letters
from bench.data.user_files.columns import KNOWN, PLAIN, Parts, read_parts, restates
from bench.data.user_files.notices import announce, describe
from bench.data.user_files.rows import filled
from bench.data.user_files.tables import read_table
from bench.errors import InputError


class Row(NamedTuple):
    where: str
    sample: Sample
    answers: tuple[str, ...]
    """All that are right. The sample has the first."""
    options: tuple[str, ...]
    """The letters to choose from, if it is a multiple-choice question."""


class OwnFile(NamedTuple):
    rows: list[Row]
    roles: dict[str, str]
    ignored: list[str]
    """The other columns that hold anything."""
    notice: str
    """How it was read, for the user."""


def read_samples(path: Path) -> list[Sample]:
    """One sample for each row, in the file's order. Blank rows are skipped."""
    file = read_own_file(Path(path))
    announce(Path(path), file.notice)
    return [row.sample for row in file.rows]


def read_own_file(path: Path) -> OwnFile:
    located, notes = read_table(path, KNOWN)
    located = [(where, record) for where, record in located if any(map(filled, record.values()))]
    if not located:
        raise InputError(f"{path} holds no samples. Add rows with `text`, `question` and `answer`, or `messages`.")
    records = [record for _, record in located]
    # Decided for the whole file, since a real document may happen to end with its answer.
    if 2 * sum(map(restates, records)) > len(records):
        located = [(where, {name: record[name] for name in record if name != "text"}) for where, record in located]
        notes.append("'text' only repeats the prompt and the answer.")
    found = [read_parts(record, where) for where, record in located]
    for parts in found:
        if bool(parts.answers) != bool(found[0].answers):
            raise InputError(
                f"{parts.where}: the file mixes rows that have a prompt and an answer with rows that have no answer. "
                "Complete the rows, or split the file."
            )
    notes += _letter_answers(found)
    if any(len(parts.answers) > 1 for parts in found):
        notes.append("Where a row lists several answers, any of them scores as right, and a query holds the first.")
    if fields := sorted({name for parts in found for name in parts.ignored_fields}):
        notes.append(f"These fields of messages are ignored: {', '.join(map(repr, fields))}.")
    roles = {name: role for parts in found for name, role in parts.roles.items()}
    held = {name: None for record in records for name, value in record.items() if filled(value)}
    ignored = [name for name in held if name not in roles]
    if ignored:
        notes.append("To use an ignored column, name it `context`, `system` or `answer`.")
    return OwnFile(list(map(row_of, found)), roles, ignored, describe(path, records, roles, notes))


def _letter_answers(found: list[Parts]) -> list[str]:
    """Replaces the answers of multiple-choice questions with letters, and returns a note on how."""
    asked = [(parts, parts.options) for parts in found if parts.answers and parts.options and parts.options.texts]
    if not asked:
        return []
    letters, way = right_letters([Question(p.where, options, p.answer_column, p.answers) for p, options in asked])
    for (parts, _), right in zip(asked, letters, strict=True):
        parts.answers = right
    return [f"An answer names an option by {way}. The model sees lettered options, and answers with a letter."]


def row_of(parts: Parts) -> Row:
    *earlier, last = parts.turns
    question = last["content"]
    turns = [*earlier, {**last, "content": f"{question}\n{parts.options.shown()}"} if parts.options else last]
    text = "\n\n".join(turn["content"] for turn in turns)
    if not parts.answers:
        sample = Sample("", text, "" if PLAIN in parts.roles.values() else question)
    elif parts.chat:
        sample = conversation(turns, parts.answers[0])
    else:
        sample = Sample(f"{text}\nAnswer:" if parts.options else text, parts.answers[0], question, tuple(turns))
    letters = parts.options.letters if parts.options and parts.answers else ()
    return Row(parts.where, sample, tuple(parts.answers), letters)
