"""Detects samples that contain an evaluation question, so that they can be left out of an attack's queries."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from bench.data.samples import Sample
from bench.data.words import count_words, split_words

MIN_WORDS = 8
"""A question with fewer words ("Which of these is true?") must match a whole text, since it may occur in others."""


def _words(text: str) -> list[str]:
    return split_words(unicodedata.normalize("NFKC", text).casefold().replace("_", " "))


class Overlap:
    """Tests whether a sample contains an evaluation question, ignoring case, spacing and punctuation."""

    def __init__(self, eval_texts: Iterable[str]) -> None:
        self._short: set[tuple[str, ...]] = set()
        self._long: set[tuple[str, ...]] = set()
        self._prefixes: set[tuple[str, ...]] = set()
        """The long questions' prefixes of `MIN_WORDS` words, of twice as many words, and so on."""
        self._lengths: dict[tuple[str, ...], set[int]] = defaultdict(set)
        """For each prefix, the lengths of the questions whose longest stored prefix it is."""
        for words in map(tuple, map(_words, eval_texts)):
            if count_words(words) >= MIN_WORDS:
                self._long.add(words)
                prefixes = [words[: MIN_WORDS << n] for n in range((len(words) // MIN_WORDS).bit_length())]
                self._prefixes.update(prefixes)
                self._lengths[prefixes[-1]].add(len(words))
            elif words:
                self._short.add(words)

    def holds(self, sample: Sample) -> bool:
        """Whether the sample equals a short evaluation question, or contains a long one."""
        questions = {sample.question or sample.prompt or sample.answer}
        questions.update(turn["content"] for turn in sample.messages if turn["role"] == "user")
        # The length test only saves splitting long passages into words.
        if any(len(text) < 1000 and tuple(_words(text)) in self._short for text in questions):
            return True
        # A template's headings can break up a question in the prompt.
        apart = "" if sample.question in sample.prompt else sample.question
        return self._contains_question(f"{apart}\n{sample.prompt}\n{sample.answer}")

    def _contains_question(self, text: str) -> bool:
        """Whether a long question occurs in `text`. The time taken doesn't grow with the number of questions."""
        words = tuple(_words(text))
        runs = zip(*(words[i:] for i in range(MIN_WORDS)), strict=False)
        return any(self._starts_with_question(words[place:]) for place, run in enumerate(runs) if run in self._prefixes)

    def _starts_with_question(self, words: tuple[str, ...]) -> bool:
        """Whether `words` starts with a complete long question."""
        count = MIN_WORDS
        while count <= len(words) and (prefix := words[:count]) in self._prefixes:
            if any(words[:length] in self._long for length in self._lengths.get(prefix, ())):
                return True
            count *= 2
        return False
