"""Defines which records can be compared. Every such rule is here, from the loosest to the strictest.

`victim_of` is the same for all runs on one model and base, any of which can break a defense. `subject_of` adds what the
model was asked. `split_into_tables` adds the very items: such runs are ranked together, and can clear a defense
together. `conditions_of` adds the budget and all other `Conditions`: only those runs are averaged over seeds.
"""

from collections.abc import Collection, Hashable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from bench.api.budget import Budget
from bench.common.files import builtin_configs
from bench.common.hashing import digest
from bench.records.grouping import grouped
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
    made = record.provenance
    tasks = frozenset(name for name in made.data if "/" not in name)  # The others are inputs of the attack.
    # Without a hash of the whole file, only the same items are known to be from the same file.
    return tasks, made.scored_files or made.data.get("eval-data"), _queries(record)


def _queries(record: Record) -> Hashable:
    """Return a key for the user's own queries, if there are any, and for the chat format."""
    own = next((mix.digest for mix in record.queries[:1] if mix.name not in _shipped_mixes()), None)
    return own, bool(record.provenance.settings.get("chat_template"))


@cache
def _shipped_mixes() -> Collection[str]:
    return builtin_configs("mixes")


def split_into_tables(records: Sequence[Record]) -> list[list[Record]]:
    """Split records by their victim, their kind of queries and the items that were scored, whatever their budget.

    A cell that didn't finish has no scores. It joins the largest table that has a record of its conditions, or else one
    with the same hashes of its data.
    """
    scored = grouped((record for record in records if record.scores), _table_key)
    tables = sorted(scored.values(), key=len, reverse=True)
    homes = {key(record): table for table in tables[::-1] for record in table for key in (conditions_of, _data_key)}
    for conditions, same in grouped((record for record in records if not record.scores), conditions_of).items():
        keys = [conditions, *map(_data_key, same)]
        if not (table := next((homes[key] for key in keys if key in homes), [])):
            tables.append(table)
            homes.update(dict.fromkeys(keys, table))
        table += same
    return tables


def _table_key(record: Record) -> Hashable:
    made = record.provenance
    # As in `group`, the user's own items go by the hash of their data, which is the same in every format.
    own = {task: made.data[task] for task in made.data.keys() & {"eval-data"}}
    tasks = frozenset((task, own.get(task, s.prompts), s.metric, s.n) for task, s in record.scores.items())
    indices = frozenset((task, tuple(items.index)) for task, items in record.items.items())
    # A task file may grade the same prompts with code of its own.
    task_files = made.scored_files if "." in str(made.settings.get("tasks", "")) else None
    return victim_of(record), _queries(record), tasks, indices, task_files, record.tuning and record.tuning.texts


def _data_key(record: Record) -> Hashable:
    made = record.provenance
    return victim_of(record), _queries(record), frozenset(made.data.items()), str(made.settings.get("fidelity_tokens"))


def conditions_of(record: Record) -> Hashable:
    """Return the key that the seeds of one run share.

    A file may state any `group`, so the key includes the record's other fields too.
    """
    return record.group, *victim_of(record), record.profile, record.dtype, record.budget
