"""Writes the generated parts of the manual. `make generated` runs it."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
