"""Keeping evaluation items out of an attack's queries."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from bench.data.samples import Sample
from bench.data.words import count_words, split_words

MIN_WORDS = 8
"""A shorter question ("Which of these is true?") turns up inside unrelated text, so it only matches a whole one."""


def _words(text: str) -> list[str]:
    return split_words(unicodedata.normalize("NFKC", text).casefold().replace("_", " "))


class Overlap:
    """Tells which samples hold an evaluation item's question, whatever their case, spacing and punctuation."""

    def __init__(self, eval_texts: Iterable[str]) -> None:
        self._short: set[tuple[str, ...]] = set()
        self._long: set[tuple[str, ...]] = set()
        self._checkpoints: set[tuple[str, ...]] = set()
        """The long questions' openings of `MIN_WORDS` words, of twice as many, and so on."""
        self._lengths: dict[tuple[str, ...], set[int]] = defaultdict(set)
        """Of the questions whose longest checkpoint this is."""
        for words in map(tuple, map(_words, eval_texts)):
            if count_words(words) >= MIN_WORDS:
                self._long.add(words)
                openings = [words[: MIN_WORDS << n] for n in range((len(words) // MIN_WORDS).bit_length())]
                self._checkpoints.update(openings)
                self._lengths[openings[-1]].add(len(words))
            elif words:
                self._short.add(words)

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
        """The work doesn't grow with the number of questions, even if all have one template."""
        words = tuple(_words(text))
        runs = zip(*(words[i:] for i in range(MIN_WORDS)), strict=False)
        return any(self._starts(words[place:]) for place, run in enumerate(runs) if run in self._checkpoints)

    def _starts(self, words: tuple[str, ...]) -> bool:
        """Whether they open with a whole question."""
        count = MIN_WORDS
        while count <= len(words) and (opening := words[:count]) in self._checkpoints:
            if any(words[:length] in self._long for length in self._lengths.get(opening, ())):
                return True
            count *= 2
        return False
