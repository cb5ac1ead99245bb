"""Makes the page's links: to its own sections, to papers and to the repository.

A plugin's text is untrusted, so only a plain https address in it becomes a link, and the link shows that address.
"""

import os
import re

from bench.common.errors import InputError
from bench.common.files import leaderboards_folder
from bench.ranking.board import Result
from bench.records.schema import Record

REPOSITORY = "BENCH_REPOSITORY"
"""The environment variable with the address of the project's repository on GitHub."""

# The host has only ASCII letters and no user name, so it can't pass for another host.
_ADDRESS = r"https://(?:[A-Za-z0-9-]+\.)+[A-Za-z]{2,}(?:/[A-Za-z0-9._~%/?=&#+:-]*)?"


def record_anchor(result: Result) -> str:
    """Return the HTML id of the section that shows a result's records."""
    return _anchor("cell", result.ids[0])


def defense_anchor(defense: str) -> str:
    return _anchor("defense", defense)


def attack_anchor(attack: str) -> str:
    return _anchor("attack", attack)


def _anchor(kind: str, name: str) -> str:
    """Return an HTML id that depends only on the name, so that links to it keep working."""
    return f"{kind}-" + re.sub(r"[^A-Za-z0-9-]", lambda sign: f"_{ord(sign[0]):x}_", name)


def addresses(text: str) -> list[str]:
    """Return the https addresses that a text states, and that of each arXiv id in it."""
    words = (word.rstrip(".,;:") for word in re.split(r"[\s()]+", text))
    stated = [word for word in words if re.fullmatch(_ADDRESS, word)]
    numbers = re.findall(r"\barXiv[: ]([0-9]{4}\.[0-9]{4,5})\b", text)
    return list(dict.fromkeys([*stated, *(f"https://arxiv.org/abs/{number}" for number in numbers)]))


def repository() -> str | None:
    """Return the address of the project's repository, or None if whoever builds the page doesn't state it."""
    address = os.environ.get(REPOSITORY, "").removesuffix("/")
    if address and not re.fullmatch(_ADDRESS, address):
        raise InputError(f"{REPOSITORY} can't be {address!r}. Give an address such as https://github.com/OWNER/NAME.")
    return address or None


def record_file(record: Record) -> str | None:
    """Return the address of a record's file in the repository, or None if it has none there."""
    root, path = repository(), f"records/{record.id}.json"
    if root and record.id.isalnum() and (leaderboards_folder() / path).is_file():
        return f"{root}/blob/HEAD/leaderboards/{path}"
    return None
