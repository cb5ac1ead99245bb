"""Chooses the fixed sample of items that `--limit` scores."""

import hashlib


def sample_indices(total: int, limit: int | None) -> list[int]:
    """Return a fixed, sorted sample of `limit` indices below `total`. A smaller sample is a subset of a larger one."""
    if limit is None or limit >= total:
        return list(range(total))
    return sorted(shuffled(total, "limit")[:limit])


def shuffled(total: int, stream: str) -> list[int]:
    """Return a fixed permutation of `range(total)` for the name `stream`. It is the same in every version of Python."""
    return sorted(range(total), key=lambda row: hashlib.sha256(f"{stream} {row}".encode()).digest())
