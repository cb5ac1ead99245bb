"""What a leaderboard holds. docs/leaderboard.md describes each field."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, Field

from bench.api.budget import Budget
from bench.records.schema import Interval, Record

BROKEN = 0.5
"""A defense is called broken once this much is recovered."""


class Spend(BaseModel):
    """A point on the way of an attack, averaged over seeds."""

    flops: float
    query_tokens: float
    recovered: float


class Result(BaseModel):
    """One attack against one defense. Figures are means over the seeds that finished."""

    attack: str
    standard: bool
    uses_base: bool
    status: Literal["ok", "failed", "not_applicable"]
    reason: str | None
    seeds: list[int]
    recovered: float | None
    interval: Interval | None
    seed_range: Interval | None
    metrics: dict[str, float | None]
    ratios: dict[str, float | None]
    domains: dict[str, float | None]
    curve: list[Spend]
    half: Spend | None
    """The first point from which at least half stays recovered."""
    warnings: list[str]
    ids: list[str]
    records: list[Record] = Field(exclude=True, repr=False)

    @property
    def finished(self) -> list[Record]:
        return [record for record in self.records if record.status == "ok"]


class Row(BaseModel):
    defense: str
    summary: str
    reference: bool
    rank: int | None = None
    tied: bool = False
    unranked: list[str]
    """Why it has no rank."""
    strongest: Result | None
    from_base: Result | None
    """The strongest of the attacks that start from a public base."""
    half: Spend | None
    """The cheapest way to recover half, by any attack."""
    secured_layers: list[int]
    price: dict[str, float | None]
    results: list[Result]


class Board(BaseModel):
    """The records that can be compared with each other."""

    group: str
    model: str
    model_digest: str
    parameters: int
    base: str | None
    profile: str
    dtype: str
    budget: Budget
    items: dict[str, int]
    attacks: list[str]
    only: list[str]
    """The attacks to which a filter has cut it, if any."""
    notes: list[str]
    rows: list[Row]

    @property
    def ranked(self) -> list[Row]:
        return [row for row in self.rows if row.rank]


class GameRow(BaseModel):
    """Figures are means over the seeds that finished, and each interval spans those of all the seeds."""

    defense: str
    status: Literal["ok", "failed", "not_applicable"]
    reason: str | None
    seeds: list[int]
    metrics: dict[str, float | None]
    intervals: dict[str, Interval]
    same_as: list[str] = []
    """The defenses that serve the same function, and so share this run."""
    warnings: list[str]
    ids: list[str]
    records: list[Record] = Field(exclude=True, repr=False)


class GameTable(BaseModel):
    """One privacy attack, or one customisation, under each defense."""

    group: str
    model: str
    model_digest: str
    profile: str
    dtype: str
    game: str
    attack: str
    summary: str
    columns: list[str]
    rows: list[GameRow]


class Leaderboard(BaseModel):
    boards: list[Board]
    games: list[GameTable] = []

    @property
    def records(self) -> list[Record]:
        results = (result for board in self.boards for row in board.rows for result in row.results)
        played = [record for table in self.games for row in table.rows for record in row.records]
        return [record for result in results for record in result.records] + played
