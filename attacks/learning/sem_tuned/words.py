"""Text that is rich in words of several tokens.

Bottom layers join a word's pieces, which is what a table misses most. Ordinary text has a few such words in a hundred
tokens, too few to learn that from. So some of its words give way to split ones, most of them made up.
"""

import random
import re
from collections import defaultdict
from collections.abc import Iterable

import torch

from bench import Target

from ...crops import Cycle, vocabulary

WORD = re.compile(r" [^\W\d_]{3,}")
REPLACED = 0.3
"""The share of the text's one-token words that are replaced."""
REAL, RECASED = 0.3, 0.25
"""The share of the new words that the text itself has, and of the others, the share that only change their case."""
MOST_PIECES = 4
OVERLAP = 2
ANCHOR = "a"
"""Some tokenizers treat a space differently at the start of a text, so words are read and written behind this."""


def with_split_words(target: Target, text: Cycle, tokens: int) -> Cycle:
    """Take `tokens` tokens of the text, and replace some one-token words with words of several tokens.

    The text stays as it is if the vocabulary has no whole words.
    """
    ids, whole = text.take(tokens).tolist(), _whole_words(target)
    draw = random.Random(int(torch.randint(2**62, (), generator=target.generator)))
    places = [place for place, token in enumerate(ids) if token in whole and draw.random() < REPLACED]
    real = _split(target, sorted(set(WORD.findall(target.codec.decode(text.values.tolist())))))
    made_up = _split(target, _made_up(list(whole.values()), 2 * len(places), draw))
    pieces = [[token] for token in ids]
    for place in places:
        pieces[place] = draw.choice((real if draw.random() < REAL else made_up) or [pieces[place]])
    return Cycle(torch.tensor([token for word in pieces for token in word]))


def _whole_words(target: Target) -> dict[int, str]:
    tokenizer = target.codec.tokenizer
    anchor = tokenizer.encode(ANCHOR, add_special_tokens=False)
    texts = tokenizer.batch_decode([[*anchor, token] for token in range(vocabulary(target))])
    words = (text.lstrip().removeprefix(ANCHOR) for text in texts)
    return {token: word for token, word in enumerate(words) if WORD.fullmatch(word)}


def _made_up(words: list[str], count: int, draw: random.Random) -> Iterable[str]:
    """Invent words by joining one word's start to another's end, at letters that they share."""
    endings = defaultdict(list)
    for word in words:
        for cut in range(2 + OVERLAP, len(word)):
            endings[word[cut - OVERLAP : cut]].append(word[cut:])
    for word in draw.choices(words, k=count):
        if draw.random() < RECASED:
            yield word[:2].swapcase() + word[2:]
        else:
            opening = word[: draw.randint(1 + OVERLAP, len(word))]
            yield opening + draw.choice(endings[opening[-OVERLAP:]] or [""])


def _split(target: Target, words: Iterable[str]) -> list[list[int]]:
    """Tokenize the words, and keep those of a few tokens that are all ordinary."""
    texts, known = [ANCHOR, *(ANCHOR + word for word in words)], vocabulary(target)
    anchor, *encoded = target.codec.tokenizer(texts, add_special_tokens=False)["input_ids"]
    found, special = (ids[len(anchor) :] for ids in encoded), set(target.codec.tokenizer.all_special_ids)
    return [ids for ids in found if 1 < len(ids) <= MOST_PIECES and max(ids) < known and special.isdisjoint(ids)]
