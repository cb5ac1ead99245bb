"""Small JSON results that are slow to compute, kept in the cache folder."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from bench.files import cache_folder, replacing
from bench.hashing import digest

T = TypeVar("T")
log = logging.getLogger(__name__)


def remembered(kind: str, key: str, compute: Callable[[], T]) -> T:
    """The value of `compute()`, which must be JSON and depend on nothing but `kind` and `key`."""
    path = cache_folder() / kind / f"{key}.json"
    try:
        check, value = json.loads(path.read_bytes())
        if check != digest(key, value):
            raise ValueError("its checksum is wrong")
        return value
    except OSError:
        pass
    except (ValueError, TypeError):
        log.warning("The cache file %s is damaged; computing it again.", path)
    value = compute()
    # A cache that is full or read-only costs time, not the run.
    with suppress(OSError), replacing(path) as temporary:
        temporary.write_text(json.dumps([digest(key, value), value]), encoding="utf-8")
    return value
