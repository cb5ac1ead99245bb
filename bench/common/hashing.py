"""Content hashes: of cells' inputs, of files, and as seeds."""

import hashlib
import json
from pathlib import Path


def digest(*values: object) -> str:
    """A short hash of JSON values. The order of a mapping's keys doesn't count."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def derive_seed(*values: object) -> int:
    """A 63-bit seed for the stream that `values` name. Streams with different names are independent."""
    return int(digest(*values), 16) >> 1
