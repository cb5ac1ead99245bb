"""Hashes JSON values and files, and derives random seeds from names."""

import hashlib
import json
from pathlib import Path


def digest(*values: object) -> str:
    """Return a 16-character hash of JSON values. The order of a mapping's keys doesn't affect it."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def derive_seed(*values: object) -> int:
    """Derive a 63-bit random seed from `values`. Different values give independent seeds."""
    return int(digest(*values), 16) >> 1
