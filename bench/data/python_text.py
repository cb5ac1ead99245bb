"""The English prose that ships with Python, for machines that reach no dataset."""

import ast
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from bench.data.memo import remembered
from bench.errors import DataUnavailable, unknown
from bench.hashing import derive_seed, digest, file_digest

SHARES = {"queries": 73, "validation": 3, "calibration": 5, "tasks": 16, "fidelity": 3}
"""Percent of the paragraphs in each split."""
MIN_WORDS = 12
FEWEST_PARAGRAPHS = 2000
# Test suites, and packages that distributions split off, would make the text differ between installs of one version.
SKIPPED = {"test", "tests", "idlelib", "tkinter", "turtle", "turtledemo", "lib2to3", "distutils", "ensurepip", "venv"}
WORD = re.compile(r"""[("'*`]*[A-Za-z][a-z'’-]*[)"'*`.,;:?!]*""")  # noqa: RUF001


def paragraphs(split: str) -> list[str]:
    """One split's paragraphs, in a fixed shuffled order. The splits share none."""
    if split not in SHARES:
        raise unknown("split of Python's text", split, SHARES)
    return list(_splits()[split])


@cache
def _splits() -> dict[str, list[str]]:
    key = digest(sys.version, sysconfig.get_path("stdlib"), file_digest(Path(__file__)))
    return remembered("python-text", key, _collect)


def _collect() -> dict[str, list[str]]:
    found: list[str] = []
    seen: set[str] = set()
    for text in _texts():
        for paragraph in _prose(text):
            # Docstrings are often copies of each other with a word changed, which would leak across the splits.
            words = re.findall(r"[a-z0-9]+", paragraph.lower())
            runs = {" ".join(words[i : i + MIN_WORDS]) for i in range(max(len(words) - MIN_WORDS, 0) + 1)}
            if seen.isdisjoint(runs):
                seen |= runs
                found.append(paragraph)
    if len(found) < FEWEST_PARAGRAPHS:
        raise DataUnavailable(
            f"This Python's standard library holds only {len(found)} paragraphs of prose. "
            "Use a Python that was installed with its .py sources, or pass --data-dir."
        )
    names = [name for name, share in SHARES.items() for _ in range(share)]
    splits: dict[str, list[str]] = {name: [] for name in SHARES}
    for paragraph in sorted(found, key=derive_seed):
        splits[names[derive_seed("split", paragraph) % len(names)]].append(paragraph)
    return splits


def _texts() -> Iterator[str]:
    """The language reference's topics, then every docstring. Modules are parsed, because importing one runs it."""
    root = Path(sysconfig.get_path("stdlib"))
    for node in _nodes(root / "pydoc_data" / "topics.py"):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
    for name in sorted(sys.stdlib_module_names - SKIPPED - {"pydoc_data"}):
        for path in [root / f"{name}.py", *sorted((root / name).rglob("*.py"))]:
            if SKIPPED.isdisjoint(path.relative_to(root).parts):
                for node in _nodes(path):
                    if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                        yield ast.get_docstring(node) or ""


def _nodes(path: Path) -> Iterator[ast.AST]:
    if not path.is_file():
        return iter(())
    with warnings.catch_warnings(action="ignore"):
        return ast.walk(ast.parse(path.read_bytes()))


def _prose(text: str) -> Iterator[str]:
    """The paragraphs that read as sentences, each on one line: no code, tables or grammar rules."""
    for block in re.split(r"\n\s*\n", text):
        words = block.split()
        plain = sum(WORD.fullmatch(word) is not None for word in words)
        if len(words) >= MIN_WORDS and plain >= 0.75 * len(words) and ">>>" not in words:
            yield " ".join(words)
