"""A disk cache for small JSON values that are slow to compute. Each value has its own file, with a checksum."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from bench.common.cache_kinds import UserCache
from bench.common.files import atomic_write
from bench.common.hashing import digest

T = TypeVar("T")
log = logging.getLogger(__name__)


def disk_cached(kind: UserCache, key: str, compute: Callable[[], T]) -> T:
    """Return the value cached under `key`, or call `compute` and cache its result.

    The result must be JSON, and must depend only on `kind` and `key`.
    """
    path = kind.folder() / f"{key}.json"
    if found := read_cached(path, key):
        return found[0]
    value = compute()
    with suppress(OSError):  # If the cache is full or read-only, the run goes on without it.
        write_cached(path, key, value)
    return value


def read_cached(path: Path, key: str) -> list[Any]:
    """Read a cached value. Return `[value]`, or `[]` if the file is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
        if content["check"] == digest(key, content["value"]):
            return [content["value"]]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (ValueError, KeyError, TypeError, RecursionError, OSError):
        pass
    log.warning("%s is damaged, so it is computed again.", path)
    return []


def write_cached(path: Path, key: str, value: Any) -> None:
    """Write a value to a cache file, with a checksum that covers the key and the value."""
    with atomic_write(path) as temporary:
        temporary.write_text(json.dumps({"check": digest(key, value), "value": value}), encoding="utf-8")
