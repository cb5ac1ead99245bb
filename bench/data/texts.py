"""Provides the texts that need no download, in disjoint splits: prose as paragraphs, and queries as samples."""

from bench.common.files import configs_folder
from bench.common.hashing import derive_seed
from bench.data import python_text, written
from bench.data.prompts import alpaca, mmlu
from bench.data.samples import Sample

PYTHON_TEXT, NIGHTLY_TEXT = "python-text", "nightly-text"
ARTICLES = "articles"
"""The name of the model-written encyclopedia paragraphs that stand in for WikiText. No attack gets them."""
PROSE = (NIGHTLY_TEXT, ARTICLES)
INSTRUCTIONS, EXAM = "written-instructions", "written-exam"
TEXTS = (PYTHON_TEXT, NIGHTLY_TEXT, INSTRUCTIONS, EXAM)
"""The names of the texts that a query mix can use."""
QUERY_SPLITS = ("queries", "validation", "calibration")

_NIGHTLY = {
    "tasks": slice(128),
    "fidelity": slice(128, 168),
    "calibration": slice(168, 208),
    "validation": slice(208, 224),
    "queries": slice(224, None),
}
_ARTICLES = {"fidelity": slice(80), "calibration": slice(80, None)}


def paragraphs(text: str, split: str) -> list[str]:
    """Return the paragraphs of one split of a text, in a fixed shuffled order."""
    if text == PYTHON_TEXT:
        return python_text.paragraphs(split)
    if text == NIGHTLY_TEXT:
        return _lines("nightly")[_NIGHTLY[split]]
    # The articles alone are too few to calibrate TaylorMLP's ranges on.
    more = python_text.paragraphs(split) if split == "calibration" else []
    return _lines(ARTICLES)[_ARTICLES[split]] + more


def query_splits(text: str) -> list[list[Sample]]:
    """Return a text's samples for each of `QUERY_SPLITS`, in a fixed shuffled order."""
    if text == INSTRUCTIONS:
        samples = list(map(alpaca, written.rows("instructions")))
    elif text == EXAM:
        samples = [
            mmlu({**row, "choices": [row[letter] for letter in "ABCD"], "answer": "ABCD".index(row["answer"])})
            for row in written.rows("exam")
        ]
    else:
        return [[Sample("", paragraph) for paragraph in paragraphs(text, split)] for split in QUERY_SPLITS]
    samples.sort(key=lambda sample: derive_seed(sample.prompt))
    held = len(samples) // 10
    return [samples[2 * held :], samples[:held], samples[held : 2 * held]]


def _lines(name: str) -> list[str]:
    lines = (configs_folder() / "texts" / f"{name}.txt").read_text(encoding="utf-8").splitlines()
    return sorted(lines, key=derive_seed)
