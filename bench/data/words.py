"""Splits text into words, including in scripts that put no spaces between words."""

import unicodedata
from functools import cache

_UNSPACED_ALPHABETS = ("THAI ", "LAO ", "KHMER ", "MYANMAR ", "TAI ", "NEW TAI LUE ", "JAVANESE ", "BALINESE ")
"""The prefixes of the Unicode character names of alphabets that are written without spaces."""
LETTERS_PER_WORD = 2.5
"""The assumed letters per word in those alphabets. Most words are longer, so word counts err on the high side."""


@cache
def _in_unspaced_alphabet(character: str) -> bool:
    return unicodedata.name(character, "").startswith(_UNSPACED_ALPHABETS)


def is_unspaced(character: str) -> bool:
    """Whether a word may begin or end at this character with no space, as in Chinese, Japanese or Thai."""
    is_letter = unicodedata.category(character)[0] in "LMN"
    return is_letter and (unicodedata.east_asian_width(character) == "W" or _in_unspaced_alphabet(character))


class _Spacing(dict[int, str]):
    """A table for `str.translate` that turns punctuation into spaces, and puts spaces around unspaced characters."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        in_word = character == "_" or unicodedata.category(character)[0] in "LMN"
        self[code] = f" {character} " if is_unspaced(character) else character if in_word else " "
        return self[code]


_SPACING = _Spacing()


def split_words(text: str) -> list[str]:
    """Split a text into its words, without punctuation. In a script with no spaces, each character stands alone."""
    return text.translate(_SPACING).split()


def count_words(pieces: tuple[str, ...]) -> float:
    """Estimate how many words the pieces from `split_words` make."""
    letters = sum(_in_unspaced_alphabet(piece[0]) for piece in pieces)
    return len(pieces) - letters + letters / LETTERS_PER_WORD


def truncate(text: str, length: int) -> str:
    """Truncate the text to at most `length` characters, at a word boundary if there is one."""
    if len(text) <= length:
        return text
    for end in range(length, 0, -1):
        last, following = text[end - 1], text[end]
        between_words = following.isspace() or is_unspaced(last) or is_unspaced(following)
        if between_words and not last.isspace() and unicodedata.category(following)[0] != "M":
            return text[:end]
    return text[:length]
