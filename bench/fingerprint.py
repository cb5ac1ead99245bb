"""Hashes of the harness's source, so that nothing stored outlives the code that made it."""

from functools import cache
from pathlib import Path

from bench.hashing import digest, file_digest

ROOT = Path(__file__).parent
LAYERS = (
    *("cli", "report", "workflows", "ranking", "runner", "metrics"),
    *("records", "training", "tasks", "api", "data", "models"),
)
"""No package imports one that comes before it here, so it can run no code of theirs."""
APART = ("attacks", "defenses", "runner/games/customization", "runner/executors", "runner/fit")
"""Plugins, which are hashed one by one, and what only decides where a cell runs."""


@cache
def harness_digest(top: str) -> str:
    """Covers the package `top` and all that it may import, at any depth.

    It names what to leave out and not what to take, so a file that moves or is new counts wherever it lies.
    """
    left_out = [ROOT / name for name in (*LAYERS[: LAYERS.index(top)], *APART)]
    files = [file for file in ROOT.rglob("*.py") if not any(map(file.is_relative_to, left_out))]
    if not any(file.is_relative_to(ROOT / top) for file in files):
        raise RuntimeError(f"bench/{top} holds no source files to hash. Install semiopen-bench with its source.")
    return digest({file.relative_to(ROOT).as_posix(): file_digest(file) for file in files})
