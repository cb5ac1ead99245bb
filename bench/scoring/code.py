"""HumanEval and MBPP, with the prompts and verdicts of bigcode-evaluation-harness."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class CodeOptions:
    unsandboxed: bool = False
    """Run generated programs without bubblewrap (`--unsafe-no-sandbox`)."""
    judge: Literal["builtin", "bigcode"] = "builtin"
    """Who runs the programs against their tests (`--code-judge`)."""
    generations: Path | None = None
    """A folder to save the generations in. It has no bearing on the score."""
