"""Which results can be compared, and so share a table."""

from collections.abc import Iterable
from typing import NamedTuple

from bench.api.budget import Budget
from bench.common.files import shipped
from bench.common.hashing import digest

SCORING_VERSION = 1
"""Raise it when a change to scoring makes new results incomparable with stored ones."""


class Conditions(NamedTuple):
    """All that two results must share besides their items. Copies of a shipped mix, or of the prose, may differ."""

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
    """A hash of the public base, where a copy is judged against one."""

    def group(self, items: Iterable[str]) -> str:
        """`items` has a hash for each scored row, of what the model is asked and what counts as right."""
        mix = {"mix_digest": ""} if self.mix in shipped("mixes") else {"mix": ""}
        shared = {name: value for name, value in self._asdict().items() if name != "base" or value}
        return digest(SCORING_VERSION, {**shared, **mix, "budget": self.budget.model_dump()}, sorted(items))
