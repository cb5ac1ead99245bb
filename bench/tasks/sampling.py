"""Which items `--limit` scores."""

import hashlib


def sample_indices(total: int, limit: int | None) -> list[int]:
    """A fixed sample of `limit` of `total` rows, sorted. A smaller limit's sample is part of a larger one's."""
    if limit is None or limit >= total:
        return list(range(total))
    return sorted(shuffled(total, "limit")[:limit])


def shuffled(total: int, stream: str) -> list[int]:
    """A fixed order of `total` rows for each name. It rests on SHA-256, so no version of Python changes it."""
    return sorted(range(total), key=lambda row: hashlib.sha256(f"{stream} {row}".encode()).digest())
