"""Which defense a vendor should use, of those that fit their enclave."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic import BaseModel, Field

from bench.ranking.board import AttackersCost, Doubt, Entry, Verdict
from bench.ranking.results import gives_up_more
from bench.records.schema import Interval


class Candidate(BaseModel):
    defense: str
    secured_megabytes: float
    verdict: Verdict = "open"
    attack: str | None = None
    """The strongest."""
    figure: float | None = None
    interval: Interval | None = None
    utility: float | None = None
    cost: AttackersCost | None = None
    price: dict[str, float | None] = {}
    doubts: list[Doubt] = []
    published: bool = False
    """Its published records were enough, so nothing was run."""
    entry: Entry | None = Field(default=None, exclude=True, repr=False)

    def judged(self, entry: Entry | None) -> Candidate:
        if entry is None:
            return self.model_copy(update={"doubts": [Doubt(missing="no attack has a result", command=None)]})
        shared = ("verdict", "attack", "figure", "interval", "utility", "cost", "price", "doubts")
        return self.model_copy(update={**{name: getattr(entry, name) for name in shared}, "entry": entry})

    @property
    def stands(self) -> bool:
        return self.entry is not None and self.entry.stands


def choose(candidates: Sequence[Candidate]) -> Candidate | None:
    """One that held, if any did. Of those that give up no more than the best, the one with the smallest enclave."""
    standing = [candidate for candidate in candidates if candidate.stands]
    standing = [candidate for candidate in standing if candidate.verdict == "held"] or standing
    results = [(c, c.entry.row.strongest) for c in standing if c.entry and c.entry.row.strongest]
    if not results:
        return None
    best = min((result for _, result in results), key=lambda result: result.figure or 0.0)
    as_good = (candidate for candidate, result in results if not gives_up_more(result, best))
    return min(as_good, key=lambda candidate: (candidate.secured_megabytes, candidate.figure))
