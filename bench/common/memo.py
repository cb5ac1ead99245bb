"""Small JSON results that are slow to compute, each in a file with its checksum."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from bench.common.cache_kinds import UserCache
from bench.common.files import replacing
from bench.common.hashing import digest

T = TypeVar("T")
log = logging.getLogger(__name__)


def remembered(kind: UserCache, key: str, compute: Callable[[], T]) -> T:
    """The value of `compute()`, which must be JSON and depend on nothing but `kind` and `key`."""
    path = kind.folder() / f"{key}.json"
    if found := recall(path, key):
        return found[0]
    value = compute()
    with suppress(OSError):  # A cache that is full or read-only costs time, not the run.
        note(path, key, value)
    return value


def recall(path: Path, key: str) -> list[Any]:
    """The value, if there is a sound one."""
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


def note(path: Path, key: str, value: Any) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps({"check": digest(key, value), "value": value}), encoding="utf-8")
