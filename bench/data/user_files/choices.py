"""Finds the options of a user's multiple-choice questions, and works out which option each answer refers to."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from bench.common.errors import InputError
from bench.common.hashing import digest
from bench.data.user_files.json_files import parse_nested
from bench.data.user_files.rows import filled, required_text, text_of

LISTS = ("choices", "options", "endings", "candidates", "answer_choices", "answer_options")
ONE_OPTION = re.compile(r"(|op|(?:option|opt|choice|answer|ans|ending|sol|alternative)_?)([a-z]|[0-9]{1,2})")
WRONG_ANSWERS = re.compile(r"(distractor|(incorrect|wrong)_answer)(s|_?[0-9]+)?")
INDEX_COLUMNS = re.compile(r"label|gold|cop|.*_(index|idx)")
MARKED = re.compile(r"(?is)(?:(?:option|choice|answer)[ _]?)?\(?([a-z]|[0-9]+)(?:[.):]\s*(.*))?")
"""Matches a label such as `B`, `(b)` or `Option B`, with or without the option's text after it."""


class Options(NamedTuple):
    """The options of one multiple-choice question, and the columns that they came from."""

    columns: list[str]
    texts: list[str]
    """The options' texts, in order. A blank option stays as an empty string, so that the others keep their letters."""
    labels: Sequence[str] = LETTERS
    """The file's own labels for the options. The model always sees letters."""
    first: int | None = None
    """The number of the first option (0 or 1), if the options are in numbered columns."""
    typed: str = ""
    """The options as one unparsed text, if the file gives them that way. The model sees it unchanged."""

    @property
    def letters(self) -> tuple[str, ...]:
        return tuple(letter for letter, text in zip(LETTERS, self.texts, strict=False) if text)

    def shown(self) -> str:
        """Return the options as the model sees them."""
        return self.typed or "\n".join(f"{letter}. {self.texts[LETTERS.index(letter)]}" for letter in self.letters)


class Answered(NamedTuple):
    """One multiple-choice question's options, and the answers that the file gives in `column`."""

    where: str
    options: Options
    column: str
    answers: list[str]


def find_options(row: Mapping[str, Any], answers: Sequence[str], where: str) -> Options | None:
    """Find a row's options: in a list, in one column each, or as wrong answers. Return None if it has none."""
    layouts = [_options_in_cell(row[name], name, where) for name in LISTS if filled(row.get(name))]
    layouts += _options_in_columns(row, where)
    if len(layouts) > 1:
        first, second = (layout.columns[0] for layout in layouts[:2])
        raise InputError(f"{where}: both {first!r} and {second!r} hold options. Remove or rename one.")
    options = layouts[0] if layouts else _options_from_wrong_answers(answers, row, where)
    if options and options.typed:
        for answer in (answer.strip() for answer in answers):
            label = re.fullmatch(r"[A-Za-z]|[0-9]", answer)
            if label and not re.search(rf"(?i)(?<!\w){answer}(?!\w)", options.typed):
                raise InputError(
                    f"{where}: the answer {answer!r} names none of the options in {options.columns[0]!r}. "
                    'List them like ["Rome", "Paris"], or in columns A, B and so on.'
                )
    if options and not answers and options.columns[0].startswith("ans"):
        raise InputError(
            f"{where}: {options.columns[0]!r} and the like may be options or right answers. Add an `answer` column "
            'that names the right one, or list all that are right under `answers`, like ["Rome", "Roma"].'
        )
    if options is None or options.typed:
        return options
    if len(options.letters) < 2 or len(options.texts) > len(LETTERS):
        raise InputError(
            f"{where}: a question needs 2 to {len(LETTERS)} options, and {options.columns[0]!r} gives "
            f'{sum(map(bool, options.texts))}. List them like ["Rome", "Paris"], or in columns A, B and so on.'
        )
    marks = [re.fullmatch(rf"(?is)\(?{a}[.):]\s+(.+)", text) for a, text in zip(LETTERS, options.texts, strict=False)]
    return options._replace(texts=[mark[1] for mark in marks if mark]) if all(marks) else options


def _options_in_cell(value: Any, name: str, where: str) -> Options:
    """Parse the options that one cell holds, as a list, a mapping or a single text."""
    value = parse_nested(value)
    if not isinstance(value, list | dict):
        return Options([name], [], typed=required_text(value, name, where))
    labels: Any = None
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        labels, value = value.get("label"), value["text"]
    elif isinstance(value, dict):
        labels, value = list(value), list(value.values())
    elif all(isinstance(option, dict) and ("text" in option or "value" in option) for option in value):
        labels = [option.get("label", option.get("key")) for option in value]
        value = [option.get("text", option.get("value")) for option in value]
    texts = [text_of(option, name, where).strip() for option in value]
    if isinstance(labels, list) and len(labels) == len(texts) and all(isinstance(label, str) for label in labels):
        return Options([name], texts, labels)
    return Options([name], texts)


def _options_in_columns(row: Mapping[str, Any], where: str) -> list[Options]:
    """Find each run of columns that hold one option each, such as `A`, `B`, `C` or `option_1`, `option_2`."""
    families: dict[tuple[str, bool], dict[int, str]] = {}
    for name in row:
        if match := ONE_OPTION.fullmatch(re.sub(r"[().:]", "", name)):
            numbered = match[2].isdecimal()
            place = int(match[2]) if numbered else ord(match[2]) - ord("a")
            families.setdefault((match[1], numbered), {})[place] = name
    found = []
    for (_, numbered), family in families.items():
        first = int(numbered and 0 not in family)
        names: list[str] = []
        while name := family.get(first + len(names), ""):
            names.append(name)
        if len(names) > 1 and any(filled(row[name]) for name in names):
            texts = [text_of(row[name], name, where).strip() for name in names]
            found.append(Options(names, texts, first=first if numbered else None))
    return found


def _options_from_wrong_answers(answers: Sequence[str], row: Mapping[str, Any], where: str) -> Options | None:
    """Build the options from the right and wrong answers, ordered by hash so that position reveals nothing."""
    names = [name for name in row if WRONG_ANSWERS.fullmatch(name) and filled(row[name])]
    if not names or not answers:
        return None
    texts = {answer.strip() for answer in answers}
    for name in names:
        value = parse_nested(row[name])
        texts.update(text_of(text, name, where).strip() for text in (value if isinstance(value, list) else [value]))
    ordered = sorted(filter(None, texts))
    return Options(names, sorted(ordered, key=lambda text: digest(ordered, text)), labels=())


def _by_label(options: Options, answer: str) -> int | None:
    labels = [label.casefold() for label in options.labels[: len(options.texts)]]
    mark = MARKED.fullmatch(answer)
    label, text = (mark[1], mark[2]) if mark else (answer, None)
    place = labels.index(label.casefold()) if label.casefold() in labels else None
    return None if place is None or (text and text.casefold() != options.texts[place].casefold()) else place


def _by_text(options: Options, answer: str) -> int | None:
    if answer in options.texts:
        return options.texts.index(answer)
    return next((n for n, text in enumerate(options.texts) if text.casefold() == answer.casefold()), None)


def _by_number(first: int, options: Options, answer: str) -> int | None:
    number = re.fullmatch(r"(?i)(?:(?:option|choice|answer)[ _]?)?([0-9]{1,2})(?:\.0)?", answer)
    return int(number[1]) - first if number and 0 <= int(number[1]) - first < len(options.texts) else None


def _by_label_or_text(options: Options, answer: str) -> int | None:
    place = _by_label(options, answer)
    return _by_text(options, answer) if place is None else place


LABEL, TEXT, EITHER = "its label", "its text", "its label or its text"
NUMBERS = {0: "its number, counted from 0", 1: "its number, counted from 1"}
ANSWER_FORMATS: Mapping[str, Callable[[Options, str], int | None]] = {
    LABEL: _by_label,
    TEXT: _by_text,
    **{way: partial(_by_number, first) for first, way in NUMBERS.items()},
    EITHER: _by_label_or_text,
}


def right_letters(questions: Sequence[Answered]) -> tuple[list[list[str]], str]:
    """Convert each question's answers to option letters, and say how the file refers to options.

    An answer may be an option's label, text or number. That is decided for the whole file, because one row can't show
    whether numbers start at 0 or 1.
    """
    readings = {way: [_letters(question, find) for question in questions] for way, find in ANSWER_FORMATS.items()}
    ways = [way for way, letters in readings.items() if all(letters)]
    if not ways:
        nearest = max(readings.values(), key=lambda letters: sum(map(bool, letters)))
        where, options, column, answers = questions[nearest.index([])]
        raise InputError(
            f"{where}: {column!r} ({', '.join(map(repr, answers))[:80]}) names none of the options in "
            f"{', '.join(map(repr, options.columns))}. Give the right option's letter in every row, "
            "or rename those columns if they are not options."
        )
    where, options, column, _ = questions[0]
    numbers = [way for way in ways if way in NUMBERS.values()]
    first = 0 if options.first is None and INDEX_COLUMNS.fullmatch(column) else options.first
    if len(numbers) > 1 and first is not None:
        numbers = [NUMBERS[first]]
    if ways[0] == EITHER or {LABEL, TEXT} <= set(ways):
        for question, by_label, by_text in zip(questions, readings[LABEL], readings[TEXT], strict=True):
            if by_label and by_text and set(by_label) != set(by_text):
                raise _label_or_text(question, by_label[0], by_text[0])
    if LABEL in ways or not options.labels or not numbers:
        ways = ways[:1]
    else:
        ways = [TEXT, *numbers] if TEXT in ways and not INDEX_COLUMNS.fullmatch(column) else numbers
    if other := next((way for way in ways if _differ(readings[way], readings[ways[0]])), None):
        raise InputError(
            f"{where}: {column!r} may name an option by {ways[0]}, or by {other}. Give the right option's letter."
        )
    return readings[ways[0]], ways[0]


def _differ(reading: Sequence[list[str]], other: Sequence[list[str]]) -> bool:
    return list(map(set, reading)) != list(map(set, other))


def _label_or_text(question: Answered, by_label: str, by_text: str) -> InputError:
    options = question.options
    one, other = (f"{options.labels[n]}. {options.texts[n]}" for n in map(LETTERS.index, (by_label, by_text)))
    return InputError(
        f"{question.where}: {question.column!r} ({question.answers[0]!r}) is ambiguous, since it is one option's label "
        f"and another's text. In such rows, give the right option's letter and its text: {one!r} or {other!r}."
    )


def _letters(question: Answered, find: Callable[[Options, str], int | None]) -> list[str]:
    """Return the letters of the right options and of any duplicates of them, or `[]` if an answer matches no option."""
    places = [find(question.options, answer.strip()) for answer in question.answers]
    texts = question.options.texts
    right = [place for place in places if place is not None and texts[place]]
    repeats = [other for place in right for other, text in enumerate(texts) if text == texts[place]]
    return [LETTERS[place] for place in dict.fromkeys([*right, *repeats])] if len(right) == len(places) else []
