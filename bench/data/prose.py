"""Provides the prose on which a copy's agreement and KL are measured, and on which defenses calibrate."""

from bench.common.errors import unknown_name
from bench.common.hashing import digest
from bench.data.folder import DataFolder
from bench.data.texts import PROSE, paragraphs

PROSE_SPLITS = {"fidelity": "test", "calibration": "validation"}


def prose(kind: str, data: DataFolder, use: str) -> list[str]:
    """Return the passages of wikitext or one of `PROSE`. `use` is "fidelity" or "calibration", which are disjoint."""
    needs = prose_needs(kind, use)
    return [row["page"] for row in data.rows(*needs[0])] if needs else paragraphs(kind, use)


def prose_digest(kind: str, data: DataFolder, use: str) -> str:
    needs = prose_needs(kind, use)
    return data.digest(*needs[0]) if needs else digest(paragraphs(kind, use))


def prose_needs(kind: str, use: str) -> list[tuple[str, str]]:
    """Return the (dataset, split) pairs that this prose reads from the data folder."""
    if kind not in ("wikitext", *PROSE):
        raise unknown_name("kind of prose", kind, ("wikitext", *PROSE))
    if use not in PROSE_SPLITS:
        raise unknown_name("use of prose", use, PROSE_SPLITS)
    return [("eval/wikitext", PROSE_SPLITS[use])] if kind == "wikitext" else []
