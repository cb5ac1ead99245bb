"""Running text that needs no download, as paragraphs in five splits that share none."""

from bench.data import python_text
from bench.files import configs_folder
from bench.hashing import derive_seed

PYTHON_TEXT, NIGHTLY_TEXT = "python-text", "nightly-text"
TEXTS = (PYTHON_TEXT, NIGHTLY_TEXT)

_NIGHTLY = {
    "tasks": slice(128),
    "fidelity": slice(128, 168),
    "calibration": slice(168, 208),
    "validation": slice(208, 224),
    "queries": slice(224, None),
}


def paragraphs(text: str, split: str) -> list[str]:
    """In a fixed shuffled order."""
    if text == PYTHON_TEXT:
        return python_text.paragraphs(split)
    lines = (configs_folder() / "texts" / "nightly.txt").read_text(encoding="utf-8").splitlines()
    return sorted(lines, key=derive_seed)[_NIGHTLY[split]]
