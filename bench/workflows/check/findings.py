"""The results of `bench check`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from bench.common.errors import InputError, NotApplicable


@dataclass
class Finding:
    """The result of one check on one plugin. The check passed if it has no `problems` and was not `skipped`."""

    plugin: str
    check: str
    problems: list[str] = field(default_factory=list)
    skipped: str | None = None
    """Why the check could not be made here."""


class Findings:
    """Collects one plugin's findings, in the order in which the checks first ran."""

    def __init__(self, plugin: str) -> None:
        self._plugin = plugin
        self.by_check: dict[str, Finding] = {}

    def skip(self, check: str, why: str) -> None:
        self.by_check[check] = Finding(self._plugin, check, skipped=why)

    @contextmanager
    def checking(self, check: str, where: str = "") -> Iterator[list[str]]:
        """Run a check, yielding a list to which its problems are added.

        An exception counts as a problem, except for `NotApplicable` and `InputError`, which are raised again.
        """
        problems: list[str] = []
        try:
            yield problems
        except (NotApplicable, InputError):
            raise
        except Exception as error:
            problems.append(f"{type(error).__name__}: {error}")
        finding = self.by_check.setdefault(check, Finding(self._plugin, check))
        finding.problems += [f"{where}: {problem}" if where else problem for problem in dict.fromkeys(problems)]
