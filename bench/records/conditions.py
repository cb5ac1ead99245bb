"""Defines which records can be compared. Every such rule is here, from the loosest to the strictest.

`victim_of` is the same for all runs on one model and base, any of which can break a defense. `subject_of` adds what the
model was asked, and `comparable_across_budgets` the very items: such runs can clear a defense together. `table_of` adds
the budget and all other `Conditions`: only those figures are ranked against each other.
"""

from collections.abc import Collection, Hashable, Iterable
from functools import cache
from typing import NamedTuple

from bench.api.budget import Budget
from bench.common.files import builtin_configs
from bench.common.hashing import digest
from bench.records.schema import Record

SCORING_VERSION = 1
"""The version of the scoring code. Raise it when a change makes new results incomparable with stored ones."""


class Conditions(NamedTuple):
    """The settings that two records must share, besides their items, to be in the same group.

    A shipped query mix and the prose are compared by name, so users' copies of them may differ slightly.
    """

    model_digest: str
    profile: str
    dtype: str
    budget: Budget
    mix: str
    mix_digest: str
    query_length: int
    prose: str
    fidelity_tokens: int
    chat_template: bool
    base: str | None = None
    """A hash of the public base model, if the copy is compared with one."""

    def group(self, items: Iterable[str]) -> str:
        """Hash these conditions with the items, as a record's `group`.

        `items` has a hash for each scored row, of what the model is asked and what counts as right.
        """
        mix = {"mix_digest": ""} if self.mix in _shipped_mixes() else {"mix": ""}
        shared = {name: value for name, value in self._asdict().items() if name != "base" or value}
        return digest(SCORING_VERSION, {**shared, **mix, "budget": self.budget.model_dump()}, sorted(items))


def victim_of(record: Record) -> tuple[str, str | None]:
    """Return the hashes of the record's model and of its base model."""
    return record.provenance.model_digest, record.base and (record.provenance.base_digest or record.base)


def subject_of(record: Record) -> Hashable:
    """Return a key for the record's tasks, user files and chat format, ignoring the number of items."""
    made, mix = record.provenance, record.queries[0] if record.queries else None
    # Without a hash of the whole file, only the same items are known to be from the same file.
    own_items = made.scored_files or made.data.get("eval-data")
    own_queries = mix.digest if mix and mix.name not in _shipped_mixes() else None
    return frozenset(made.data), own_items, own_queries, bool(made.settings.get("chat_template"))


@cache
def _shipped_mixes() -> Collection[str]:
    return builtin_configs("mixes")


def comparable_across_budgets(one: Record, other: Record) -> bool:
    """Whether two records on one victim have the same `subject_of` and were scored on the same items."""
    if subject_of(one) != subject_of(other):
        return False
    if one.scores and other.scores:
        return _items(one) == _items(other)
    return one.provenance.data == other.provenance.data  # A cell that didn't finish has only the hashes of its data.


def _items(record: Record) -> Hashable:
    tasks = frozenset((task, score.prompts, score.metric, score.n) for task, score in record.scores.items())
    return tasks, record.tuning and record.tuning.texts


def table_of(record: Record) -> Hashable:
    """Return the key that all records of one board share.

    A file may state any `group`, so the key includes the record's other fields too.
    """
    return record.group, *victim_of(record), record.profile, record.dtype, record.budget
