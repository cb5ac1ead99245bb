"""What a check found."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from bench.common.errors import InputError, NotApplicable


@dataclass
class Finding:
    plugin: str
    check: str
    problems: list[str] = field(default_factory=list)
    skipped: str | None = None
    """Why the check could not be made here."""


class Findings:
    """One plugin's checks, in the order in which they first ran."""

    def __init__(self, plugin: str) -> None:
        self._plugin = plugin
        self.by_check: dict[str, Finding] = {}

    def skip(self, check: str, why: str) -> None:
        self.by_check[check] = Finding(self._plugin, check, skipped=why)

    @contextmanager
    def checking(self, check: str, where: str = "") -> Iterator[list[str]]:
        """Yields a list for the problems. Whatever the plugin raises is one, unless it says that it doesn't fit."""
        problems: list[str] = []
        try:
            yield problems
        except (NotApplicable, InputError):
            raise
        except Exception as error:
            problems.append(f"{type(error).__name__}: {error}")
        finding = self.by_check.setdefault(check, Finding(self._plugin, check))
        finding.problems += [f"{where}: {problem}" if where else problem for problem in dict.fromkeys(problems)]
