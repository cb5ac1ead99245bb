"""Decodes the bytes of a user's file into text."""

import math
from pathlib import Path
from typing import NamedTuple

from bench.common.errors import InputError

ENCODINGS = {"utf_8": "UTF-8", "utf_16": "UTF-16", "cp1252": "Windows-1252"}
"""The supported encodings, in order of preference. Windows-1252 is last because nearly any bytes are valid in it."""


class Decoded(NamedTuple):
    text: str
    """The decoded text, with every line ending turned into a line feed."""
    encoding: str


def decode(raw: bytes, path: Path) -> Decoded:
    """Decode `raw` with the first of `ENCODINGS` that fits. `path` is used only in the error message."""
    from charset_normalizer import from_bytes

    # No threshold, since code and symbols look like noise to the library, and are still the user's text.
    matches = from_bytes(raw, cp_isolation=list(ENCODINGS), threshold=math.inf, preemptive_behaviour=False)
    match = min(matches, key=lambda match: list(ENCODINGS).index(match.encoding), default=None)
    if match is None or "\0" in str(match):
        raise InputError(
            f'{path} is not text in {", ".join(ENCODINGS.values())}. Save it as UTF-8 ("CSV UTF-8" in Excel).'
        )
    return Decoded(str(match).replace("\r\n", "\n").replace("\r", "\n"), ENCODINGS[match.encoding])
