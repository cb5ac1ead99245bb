"""Where the repository's files are."""

from pathlib import Path

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]
V1 = ROOT / "tests" / "fixtures" / "v1"
"""What the first release wrote."""
