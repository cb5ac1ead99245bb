"""Extracts English prose from Python's standard library, for machines that can't download a dataset."""

import ast
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import decode_source
from pathlib import Path

from bench.common.cache_kinds import UserCache
from bench.common.errors import DataUnavailable, unknown_name
from bench.common.fingerprint import code_digest
from bench.common.hashing import derive_seed, digest
from bench.common.memo import disk_cached

SHARES = {"queries": 75, "validation": 2, "calibration": 4, "tasks": 17, "fidelity": 2}
"""The percentage of full paragraphs that goes to each split. Short or code-like paragraphs all go to `queries`."""
FULL_WORDS = 12
FEWEST_PARAGRAPHS = 2000
TESTS = {"test", "tests", "idle_test"}
WORD = re.compile(r"""[("'*`]*[A-Za-z][a-z'\u2019-]*[)"'*`.,;:?!]*""")


def paragraphs(split: str) -> list[str]:
    """Return one split's paragraphs, in a fixed shuffled order. No paragraph is in two splits."""
    if split not in SHARES:
        raise unknown_name("split of Python's text", split, SHARES)
    return list(_splits()[split])


@cache
def _splits() -> dict[str, list[str]]:
    key = digest(sys.version, sysconfig.get_path("stdlib"), code_digest(Path(__file__)))
    return disk_cached(UserCache.PYTHON_TEXT, key, _collect)


def _collect() -> dict[str, list[str]]:
    blocks = [" ".join(block.split()) for text in _texts() for block in re.split(r"\n\s*\n", text)]
    prose = _distinct(block for block in blocks if _is_prose(block, words=4, share=0.5))
    if len(prose) < FEWEST_PARAGRAPHS:
        raise DataUnavailable(
            f"This Python's standard library holds only {len(prose)} paragraphs of prose. "
            "Use a Python that was installed with its .py sources, or pass --data-dir."
        )
    names = [name for name, share in SHARES.items() for _ in range(share)]
    splits: dict[str, list[str]] = {name: [] for name in SHARES}
    for paragraph in sorted(prose, key=derive_seed):
        full = _is_prose(paragraph, words=FULL_WORDS, share=0.75)
        splits[names[derive_seed("split", paragraph) % len(names)] if full else "queries"].append(paragraph)
    return splits


def _is_prose(block: str, words: int, share: float) -> bool:
    """Whether a block has at least `words` words, of which at least the fraction `share` are plain English."""
    found = block.split()
    if len(found) < words or ">>>" in found:
        return False
    return sum(WORD.fullmatch(word) is not None for word in found) >= share * len(found)


def _distinct(blocks: Iterable[str]) -> list[str]:
    """Drop each block that shares a run of `FULL_WORDS` words with an earlier one, or differs only in punctuation.

    Docstrings are often copies of each other with a word changed, which would leak across the splits.
    """
    kept = []
    seen: set[str] = set()
    for block in blocks:
        words = re.findall(r"[a-z0-9]+", block.lower())
        runs = {" ".join(words[i : i + FULL_WORDS]) for i in range(max(len(words) - FULL_WORDS, 0) + 1)}
        if seen.isdisjoint(runs):
            seen |= runs
            kept.append(block)
    return kept


def _texts() -> Iterator[str]:
    """Yield the language reference, then the standard library's docstrings and comments. No module is imported."""
    root = Path(sysconfig.get_path("stdlib"))
    for node in _nodes(_source(root / "pydoc_data" / "topics.py")):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
    for name in sorted(sys.stdlib_module_names - {"pydoc_data"}):
        for path in [root / f"{name}.py", *sorted((root / name).rglob("*.py"))]:
            source = _source(path) if TESTS.isdisjoint(path.relative_to(root).parts) else ""
            for node in _nodes(source):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                    yield ast.get_docstring(node) or ""
            for comment in re.findall(r"(?m)(?:^[ \t]*#.*\n)+", source):
                yield re.sub(r"(?m)^[ \t]*#+", "", comment)


def _source(path: Path) -> str:
    return decode_source(path.read_bytes()) if path.is_file() else ""


def _nodes(source: str) -> Iterator[ast.AST]:
    with warnings.catch_warnings(action="ignore"):
        return ast.walk(ast.parse(source))
