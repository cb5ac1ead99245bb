"""Keeping evaluation items out of an attack's queries."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from bench.data.samples import Sample

MIN_WORDS = 8
"""A shorter question ("Which of these is true?") turns up inside unrelated text, so it only matches a whole one."""


class _Letters(dict[int, str]):
    """A table for `str.translate` that turns punctuation into spaces."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        if unicodedata.category(character)[0] not in "LMN":
            self[code] = " "
        else:
            # Chinese and Japanese put no spaces between words, so each of their characters counts as one.
            self[code] = f" {character} " if unicodedata.east_asian_width(character) == "W" else character
        return self[code]


_LETTERS = _Letters()


def _words(text: str) -> list[str]:
    return unicodedata.normalize("NFKC", text).casefold().translate(_LETTERS).split()


class Overlap:
    """Tells which samples hold an evaluation item's question, whatever their case, spacing and punctuation."""

    def __init__(self, eval_texts: Iterable[str]) -> None:
        self._short: set[tuple[str, ...]] = set()
        self._by_opening: dict[tuple[str, ...], set[str]] = defaultdict(set)
        for words in map(_words, eval_texts):
            if len(words) >= MIN_WORDS:
                self._by_opening[tuple(words[:MIN_WORDS])].add(f" {' '.join(words)} ")
            elif words:
                self._short.add(tuple(words))

    def holds(self, sample: Sample) -> bool:
        questions = {sample.question or sample.prompt or sample.answer}
        questions.update(turn["content"] for turn in sample.messages if turn["role"] == "user")
        # The length test only saves splitting long passages into words.
        if any(len(text) < 1000 and tuple(_words(text)) in self._short for text in questions):
            return True
        # A template's headings can break up a question in the prompt.
        apart = "" if sample.question in sample.prompt else sample.question
        return self._contained(f"{apart}\n{sample.prompt}\n{sample.answer}")

    def _contained(self, text: str) -> bool:
        words = _words(text)
        runs = zip(*(words[i:] for i in range(MIN_WORDS)), strict=False)
        openings = set(filter(self._by_opening.__contains__, runs))
        joined = f" {' '.join(words)} " if openings else ""
        return any(question in joined for opening in openings for question in self._by_opening[opening])
