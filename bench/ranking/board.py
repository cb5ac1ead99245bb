"""The data classes of a leaderboard. docs/reference/formats.md describes each field."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from pydantic import BaseModel, Field

from bench.api.budget import Budget
from bench.common.errors import unknown_name
from bench.metrics.leads import SeedScores
from bench.metrics.warnings import MIN_UTILITY
from bench.ranking.frames import leaderboard_frame
from bench.ranking.threat import Threat
from bench.records.grouping import mean
from bench.records.schema import Interval, Record
from bench.records.tracks import TrackName

if TYPE_CHECKING:
    import pandas as pd

RowVerdict = Literal["broken", "open", "held"]


class RunCost(NamedTuple):
    """The FLOPs and query tokens that a run of an attack used."""

    flops: float
    query_tokens: float


def mean_cost(seeds: Sequence[Record]) -> RunCost:
    """Return the mean FLOPs and query tokens of an attack's records, which are one for each seed."""
    return RunCost(*(mean([getattr(record.cost, name) for record in seeds]) or 0.0 for name in RunCost._fields))


def utility_of(price: Mapping[str, float | None]) -> float | None:
    """Return the utility that tables show: the lower of `utility` and `tuning_utility` in a record's `price`."""
    return min(
        (share for name in ("utility", "tuning_utility") if (share := price.get(name)) is not None), default=None
    )


class CostPoint(BaseModel):
    """One point of an attack's cost curve: how much it had spent and recovered by then, averaged over seeds."""

    flops: float
    query_tokens: float
    recovered: float
    """The share recovered, in the metric by which the track is judged."""


class AttackersCost(BaseModel):
    """The cost of the cheapest run that breaks a defense, or of the most expensive run if none breaks it."""

    attack: str
    breaks: bool
    query_tokens: float
    flops: float
    h100_seconds: float
    """The FLOPs divided by an H100's assumed throughput. This is computed, not measured."""
    dollars: float
    seconds: float
    """The time that the attack took, as measured on `hardware`."""
    hardware: str


class Doubt(BaseModel):
    """One reason why a defense that is not broken has the verdict `open` instead of `held`."""

    missing: str
    command: str | None
    """A command that would supply the missing result, if there is one."""


class Result(BaseModel):
    """The result of one attack against one defense. Its numbers are means over the seeds that finished."""

    attack: str
    standard: bool
    uses_base: bool
    status: Literal["ok", "failed", "not_applicable"]
    reason: str | None
    seeds: list[int]
    measure: str
    """The name of the metric whose value is in `figure`."""
    figure: float | None
    figure_interval: Interval | None
    seed_range: Interval | None
    recovered: float | None
    interval: Interval | None
    metrics: dict[str, float | None]
    ratios: dict[str, float | None]
    domains: dict[str, float | None]
    curve: list[CostPoint]
    half: CostPoint | None
    """The cost of the finished run if it recovered half or more, and otherwise None."""
    warnings: list[str]
    ids: list[str]
    records: list[Record] = Field(exclude=True, repr=False)

    @property
    def finished(self) -> list[Record]:
        return [record for record in self.records if record.status == "ok"]

    @cached_property
    def spent(self) -> RunCost:
        return mean_cost(self.finished)

    @cached_property
    def seed_scores(self) -> SeedScores:
        return SeedScores(self.finished)


class Row(BaseModel):
    """One defense in a board, with its verdict, its rank and the result of each attack."""

    defense: str
    verdict: RowVerdict = "open"
    doubts: list[Doubt] = []
    at_floor: bool = False
    """Whether the defense is broken, but not significantly worse than securing every weight."""
    cost: AttackersCost | None = None
    summary: str
    reference: bool
    rank: int | None = None
    tied: bool = False
    unranked: list[str] = []
    """The reasons why the defense has no rank."""
    strongest: Result | None
    """The result that recovers most in this board."""
    worst_case: Result | None = Field(default=None, exclude=True, repr=False)
    """The result that the verdict rests on, which may be in another board."""
    from_base: Result | None
    """The strongest result among the attacks that start from a public base model."""
    half: CostPoint | None
    """The cost of the cheapest finished run in this board that recovers half or more."""
    secured_layers: list[int]
    price: dict[str, float | None]
    results: list[Result]

    @property
    def records(self) -> list[Record]:
        return [record for result in self.results for record in result.records]

    @property
    def broken_elsewhere(self) -> bool:
        """Whether the defense is broken by a run in another board."""
        return self.verdict == "broken" and not self.has(self.worst_case)

    def has(self, result: Result | None) -> bool:
        """Whether the result belongs to this row, and not to another board."""
        return any(own is result for own in self.results)


class Board(BaseModel):
    """One table of a leaderboard: the defenses that were attacked on the same model, items and budget."""

    track: TrackName
    group: str
    model: str
    model_digest: str
    parameters: int
    base: str | None
    profile: str
    dtype: str
    budget: Budget
    threat: Threat = Threat()
    """The resources that the verdicts assume an attacking customer has."""
    items: dict[str, int]
    attacks: list[str]
    only: list[str]
    """The attacks that the user filtered the board to. It is empty if there was no filter."""
    floor: Result | None
    """The strongest result against `fully-secured`, which shows what the model's outputs alone give away."""
    notes: list[str]
    rows: list[Row]

    def to_frame(self, per: Literal["defense", "attack"] = "defense") -> pd.DataFrame:
        """Return a DataFrame with a row for each defense, or for each attack against each defense."""
        if per not in ("defense", "attack"):
            raise unknown_name("kind of row", per, ["defense", "attack"])
        return Leaderboard(boards=[self]).to_frame(per)


class Column(BaseModel):
    """A column of the overview: one victim model and its track."""

    model: str
    base: str | None
    track: TrackName


class OverviewCell(BaseModel):
    """A cell of the overview: the verdict on one defense for one victim, over all of that victim's boards."""

    verdict: RowVerdict
    figure: float | None
    interval: Interval | None
    attack: str | None
    cost: AttackersCost | None
    budget: Budget
    price: dict[str, float | None]
    doubts: list[Doubt]
    command: str
    """The command that repeats the run behind the verdict."""
    row: Row = Field(exclude=True, repr=False)

    @property
    def utility(self) -> float | None:
        return utility_of(self.price)

    @property
    def is_usable_and_tried(self) -> bool:
        """Whether some attack has a measured share recovered, and the served model keeps at least `MIN_UTILITY`."""
        return self.figure is not None and (self.utility is None or self.utility >= MIN_UTILITY)


class OverviewRow(BaseModel):
    defense: str
    reference: bool
    summary: str
    paper: str
    claim: str
    cells: list[OverviewCell | None]
    """A cell for each column, or None where the defense has not run on that victim."""


class Overview(BaseModel):
    """The summary table of a leaderboard, with a row for each defense and a column for each victim."""

    columns: list[Column] = []
    rows: list[OverviewRow] = []


class GameRow(BaseModel):
    """The result of a privacy attack or a customisation under one defense.

    Figures are means over the seeds that finished, and each interval spans the intervals of all those seeds.
    """

    defense: str
    status: Literal["ok", "failed", "not_applicable"]
    reason: str | None
    seeds: list[int]
    metrics: dict[str, float | None]
    intervals: dict[str, Interval]
    same_as: list[str] = []
    """The other defenses that compute the same outputs, and so share this run."""
    warnings: list[str]
    ids: list[str]
    records: list[Record] = Field(exclude=True, repr=False)


class GameTable(BaseModel):
    """The results of one privacy attack, or one customisation, with a row for each defense."""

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
    untried: dict[str, str | None] = {}
    """The defenses that have no row here, each mapped to the row with the same outputs, or to None."""

    def to_frame(self) -> pd.DataFrame:
        """Return a DataFrame with a row for each metric under each defense."""
        return Leaderboard(boards=[], games=[self]).to_frame("game")


class Leaderboard(BaseModel):
    """All the boards and game tables that were built from a set of records, and their overview."""

    threat: Threat = Threat()
    overview: Overview = Overview()
    boards: list[Board]
    games: list[GameTable] = []

    @property
    def records(self) -> list[Record]:
        played = [record for table in self.games for row in table.rows for record in row.records]
        return [record for board in self.boards for row in board.rows for record in row.records] + played

    def to_frame(self, per: Literal["defense", "attack", "game", "victim"] = "defense") -> pd.DataFrame:
        """Return a DataFrame with a row for each defense, attack, game metric or (`victim`) overview cell."""
        return leaderboard_frame(self.model_dump(), per)
