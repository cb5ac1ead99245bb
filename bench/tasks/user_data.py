"""Scores a model on the user's `--eval-data`, by whether it can tell which answer belongs to which prompt.

An item is set against rivals: other rows, with another prompt and another answer. It wins against one if the two
prompts with their own answers are likelier than with the answers swapped. Each answer and each prompt stands once on
either side, so an answer's length or frequency cancels out, and a model that ignores the prompt scores one half.
Of several right answers, the likeliest counts.

In a file of multiple-choice questions, an item is right if the likeliest of its options' letters is. Where a tuning is
judged and the answers are a few labels, it is right if the likeliest of the labels is.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import astuple
from functools import cached_property
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from bench.common.errors import InputError
from bench.common.hashing import digest
from bench.data.samples import ChatTemplate, Sample
from bench.data.user_files.columns import UNANSWERED
from bench.data.user_files.notices import announce
from bench.data.user_files.reading import UserRow, read_user_file
from bench.data.words import truncate
from bench.tasks.cloze import TIE
from bench.tasks.labels import class_labels, extensions, guessing_score, share_right, without_extensions
from bench.tasks.options import TaskOptions
from bench.tasks.sampling import sample_indices, shuffled
from bench.tasks.task import Advance, Item, Outcome

if TYPE_CHECKING:
    from bench.models.inference.predictor import Predictor

VERSION = 1
RIVALS = 2
# Later words of an answer follow from its earlier ones more than from the prompt, and cost as much to score.
ANSWER_CHARACTERS = 160
CONTEXT_CHARACTERS = 400
"""The most characters of a plain-text row that are used as its prompt."""


class Pair(NamedTuple):
    """A row's prompt and answers, as they are scored."""

    prompt: str
    answers: tuple[str, ...]
    """The accepted answers, each truncated to `ANSWER_CHARACTERS`."""

    def differs(self, other: Pair) -> bool:
        return self.prompt != other.prompt and set(self.answers).isdisjoint(other.answers)


class UserDataTask:
    """The task that scores a model on the file given with `--eval-data`."""

    name = "eval-data"

    def __init__(self, path: Path, options: TaskOptions) -> None:
        self.path, self.options = path, options

    @cached_property
    def _rows(self) -> list[UserRow]:
        file = read_user_file(self.path, self.options.columns)
        doubtful = [name for name in file.ignored if name not in ("id", "index")]
        if UNANSWERED in file.roles.values() and doubtful:
            raise InputError(
                f"{self.path.name} has questions to score, and no answers. If one of {', '.join(map(repr, doubtful))} "
                "holds them, give --columns answer=NAME. To score the questions as plain text, give text=NAME instead."
            )
        if waiting := next((row for row in file.rows if row.sample.messages and not row.answers), None):
            raise InputError(f"{waiting.where}: the chat has no answer to score. End it with the assistant's turn.")
        announce(self.path, file.notice)
        if note := _truncation_notice(file.rows):
            announce(self.path, f"In {self.path.name}, {note}")
        return file.rows

    @cached_property
    def _multiple_choice(self) -> bool:
        return all(row.options for row in self._rows)

    @cached_property
    def _labels(self) -> list[str]:
        """The class labels, or `[]` if the file is not scored as a classification."""
        if not self.options.labels or self._multiple_choice or not all(row.sample.prompt for row in self._rows):
            return []
        return class_labels([self._pairs[row].answers for row in self._usable])

    @cached_property
    def _pairs(self) -> list[Pair]:
        return list(map(_pair, self._rows))

    @cached_property
    def _usable(self) -> list[int]:
        return [row for row, pair in enumerate(self._pairs) if all(pair)]

    @cached_property
    def _contests(self) -> dict[int, list[int]]:
        """Maps each scored row to its rivals: the next rows that differ from it, in a fixed circular shuffle."""
        pairs, usable = self._pairs, self._usable
        chosen = [usable[i] for i in sample_indices(len(usable), self.options.limit)]
        if self._multiple_choice or self._labels:
            return {row: [] for row in chosen}
        ring = [row for row in shuffled(len(pairs), "rivals") if all(pairs[row])]
        places = {row: place for place, row in enumerate(ring)}
        contests = {}
        for row in chosen:
            others = (ring[(places[row] + step) % len(ring)] for step in range(1, len(ring)))
            if found := list(islice((other for other in others if pairs[row].differs(pairs[other])), RIVALS)):
                contests[row] = found
        if not contests:
            raise InputError(
                f"{self.path.name} can't be scored: each row is compared with one that has another prompt and another "
                f"answer (in its first {ANSWER_CHARACTERS} characters), and there is none. "
                "Give --eval-data at least two rows that differ in both."
            )
        if left := [row for row, pair in enumerate(pairs) if not all(pair)] + sorted({*chosen} - contests.keys()):
            announce(
                self.path,
                f"Rows that are too short, or that share their prompt or an answer with every other, are not scored: "
                f"{len(left):,}, such as {self._rows[left[0]].where}.",
            )
        return contests

    def identity(self) -> str:
        rows = [astuple(row.sample) for row in self._rows]
        several = any(row.options or len(row.answers) > 1 for row in self._rows)
        right = [[(row.answers, row.options) for row in self._rows]] if several else []
        labels = [self._labels] if self._labels else []
        return digest(VERSION, self.name, rows, list(self._contests.items()), self.options.chat, *right, *labels)

    def held_out(self) -> list[Sample]:
        """Return the samples of the scored rows, without truncation."""
        return [self._rows[row].sample for row in self._contests]

    def texts(self) -> list[str]:
        return [sample.question or sample.prompt or sample.answer for sample in self.held_out()]

    def score(self, predictor: Predictor, advance: Advance) -> dict[str, Outcome]:
        rows, contests = self._rows, self._contests
        if self._multiple_choice:
            asked = [(row, letter) for row in contests for letter in rows[row].options]
            logprob, prompts = self._logprobs(asked, predictor, advance)
            scores = [
                share_right({letter: logprob[row, letter] for letter in rows[row].options}, rows[row].answers)
                for row in contests
            ]
            at_random = fmean(len(rows[row].answers) / len(rows[row].options) for row in contests)
            by_letter = Counter(letter for row in contests for letter in rows[row].answers)
            constant = (count / len(contests) for count in by_letter.values())
            chance = guessing_score(at_random, constant, len(contests))
        elif labels := self._labels:
            logprob, prompts = self._logprobs(
                [(row, label) for row in contests for label in labels], predictor, advance
            )
            longer, right = extensions(labels, predictor.codec), [self._pairs[row].answers for row in contests]
            fits = (without_extensions({label: logprob[row, label] for label in labels}, longer) for row in contests)
            scores = list(map(share_right, fits, right))
            chance = max(fmean(label in answers for answers in right) for label in labels)
        else:
            duels = [(row, rival) for row, rivals in contests.items() for rival in rivals]
            asked = [(a, answer) for duel in duels for a in duel for b in duel for answer in self._pairs[b].answers]
            logprob, prompts = self._logprobs(asked, predictor, advance)

            def fit(asking: int, answering: int) -> float:
                return max(logprob[asking, answer] for answer in self._pairs[answering].answers)

            def win(row: int, rival: int) -> float:
                margin = fit(row, row) + fit(rival, rival) - fit(row, rival) - fit(rival, row)
                return 0.5 if abs(margin) <= TIE else float(margin > 0)

            scores, chance = [fmean(win(row, rival) for rival in rivals) for row, rivals in contests.items()], 0.5
        outcome = Outcome(
            score=fmean(scores),
            n=len(scores),
            total=len(self._usable),
            chance=chance,
            metric="acc" if self._multiple_choice or self._labels else "pair_acc",
            prompts=prompts,
            items=[Item(index=row, score=score) for row, score in zip(contests, scores, strict=True)],
        )
        return {self.name: outcome}

    @cached_property
    def _full_answers(self) -> dict[str, str]:
        """Maps each truncated answer to the full answer."""
        whole = (answer.strip() for row in self._rows for answer in row.answers)
        return {truncate(answer, ANSWER_CHARACTERS): answer for answer in whole if len(answer) > ANSWER_CHARACTERS}

    def _texts(self, row: int, answer: str, chat: ChatTemplate | None) -> tuple[str, str]:
        source, prompt = self._rows[row].sample, self._pairs[row].prompt
        if not (chat and source.prompt):
            return Sample(prompt, answer).texts()
        # The template is given the full answer, since it would take truncated reasoning for the answer itself.
        context, written = Sample(prompt, self._full_answers.get(answer, answer), messages=source.messages).texts(chat)
        if answer in self._full_answers:
            before, kept, _ = written.partition(answer)
            written = before + kept if kept else truncate(written, ANSWER_CHARACTERS)
        return context, written

    def _logprobs(
        self, asked: list[tuple[int, str]], predictor: Predictor, advance: Advance
    ) -> tuple[dict[tuple[int, str], float], str]:
        """Return the log-probability of each (row, answer) in `asked`, and a hash of the texts that were scored."""
        from bench.models.inference.generation import context_window
        from bench.models.inference.likelihood import encode_pairs, likelihoods

        chat = predictor.codec if self.options.chat else None
        texts = {key: self._texts(*key, chat) for key in asked}
        requests = encode_pairs(predictor.codec, list(texts.values()))
        window = context_window(predictor)
        for (row, _), request in zip(texts, requests, strict=True):
            length = len(request.context) + len(request.continuation) - 1
            if length > window + predictor.codec.forces_start and self._rows[row].sample.prompt:
                raise InputError(
                    f"{self._rows[row].where} is {length:,} tokens long with an answer, and the model reads at most "
                    f"{window:,}, so it would not see the prompt's start. Shorten or remove the row."
                )
        scored = likelihoods(predictor, requests, advance)
        return {key: one.logprob for key, one in zip(texts, scored, strict=True)}, digest(list(texts.items()))


def _pair(row: UserRow) -> Pair:
    """Return a row's prompt and truncated answers. A plain text is cut in two, as a prompt and an answer."""
    prompt, answers = row.sample.prompt, row.answers
    if not prompt:
        text = row.sample.answer.strip()
        prompt = truncate(text, min(len(text) // 2, CONTEXT_CHARACTERS))
        answers = (text[len(prompt) :],)
    return Pair(prompt, tuple(truncate(answer.strip(), ANSWER_CHARACTERS) for answer in answers))


def _truncation_notice(rows: list[UserRow]) -> str:
    """Return a notice about the text that is truncated for scoring, or an empty string if none is."""
    if not rows[0].answers:
        return (
            f"each text is cut in two: its first half, up to {CONTEXT_CHARACTERS} characters, is the prompt, "
            f"and up to {ANSWER_CHARACTERS} more are scored."
        )
    long = sum(any(len(answer.strip()) > ANSWER_CHARACTERS for answer in row.answers) for row in rows)
    return (
        f"{long:,} of {len(rows):,} answers are scored on their first {ANSWER_CHARACTERS} characters." if long else ""
    )
