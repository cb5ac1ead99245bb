"""What a leaderboard holds. docs/reference/formats.md describes each field."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from bench.api.budget import Budget
from bench.common.errors import unknown
from bench.metrics.leads import SeedScores
from bench.metrics.warnings import MIN_UTILITY
from bench.ranking.threat import Threat
from bench.records.frames import columns, frame_of
from bench.records.grouping import mean
from bench.records.schema import Interval, Record
from bench.records.tracks import TrackName

if TYPE_CHECKING:
    import pandas as pd

Verdict = Literal["broken", "open", "held"]


class Spent(NamedTuple):
    flops: float
    query_tokens: float


def spent_by(seeds: Sequence[Record]) -> Spent:
    """What one whole run spent, as a mean over its seeds."""
    return Spent(*(mean([getattr(record.cost, name) for record in seeds]) or 0.0 for name in Spent._fields))


def utility_of(price: Mapping[str, float | None]) -> float | None:
    """The utility that every table shows: the lower of `utility` and `tuning_utility`."""
    return min(
        (share for name in ("utility", "tuning_utility") if (share := price.get(name)) is not None), default=None
    )


class Spend(BaseModel):
    """A point on the way of an attack, averaged over seeds."""

    flops: float
    query_tokens: float
    recovered: float
    """The track's figure."""


class AttackersCost(BaseModel):
    """What the cheapest finished run that breaks a defense spent, or if none is known, what the dearest spent."""

    attack: str
    breaks: bool
    query_tokens: float
    flops: float
    h100_seconds: float
    """The FLOPs over an H100's assumed throughput. It is arithmetic, and not the time that anything took."""
    dollars: float
    seconds: float
    """The time that the attack took, as measured on `hardware`."""
    hardware: str


class Doubt(BaseModel):
    """Why a row is open."""

    missing: str
    command: str | None
    """One that would settle it."""


class Result(BaseModel):
    """One attack against one defense. Figures are means over the seeds that finished."""

    attack: str
    standard: bool
    uses_base: bool
    status: Literal["ok", "failed", "not_applicable"]
    reason: str | None
    seeds: list[int]
    measure: str
    """The metric that `figure` is."""
    figure: float | None
    figure_interval: Interval | None
    seed_range: Interval | None
    recovered: float | None
    interval: Interval | None
    metrics: dict[str, float | None]
    ratios: dict[str, float | None]
    domains: dict[str, float | None]
    curve: list[Spend]
    half: Spend | None
    """What the finished run spent, if it recovers half or more."""
    warnings: list[str]
    ids: list[str]
    records: list[Record] = Field(exclude=True, repr=False)

    @property
    def finished(self) -> list[Record]:
        return [record for record in self.records if record.status == "ok"]

    @cached_property
    def spent(self) -> Spent:
        return spent_by(self.finished)

    @cached_property
    def rival(self) -> SeedScores:
        return SeedScores(self.finished)


class Row(BaseModel):
    defense: str
    verdict: Verdict = "open"
    doubts: list[Doubt] = []
    at_floor: bool = False
    """It is broken, but not clearly worse than securing everything."""
    cost: AttackersCost | None = None
    summary: str
    reference: bool
    rank: int | None = None
    tied: bool = False
    unranked: list[str] = []
    """Why it has no rank."""
    strongest: Result | None
    """The strongest attack of this table."""
    worst_case: Result | None = Field(default=None, exclude=True, repr=False)
    """The run that the verdict rests on, which may be in another table."""
    from_base: Result | None
    """The strongest of the attacks that start from a public base."""
    half: Spend | None
    """The cheapest finished run of this table that recovers half."""
    secured_layers: list[int]
    price: dict[str, float | None]
    results: list[Result]

    @property
    def records(self) -> list[Record]:
        return [record for result in self.results for record in result.records]

    @property
    def broken_elsewhere(self) -> bool:
        """Whether it is broken by a run that is not in this table."""
        return self.verdict == "broken" and not self.has(self.worst_case)

    def has(self, result: Result | None) -> bool:
        """Whether the result is in this row, and not in another table."""
        return any(own is result for own in self.results)


class Board(BaseModel):
    """The records that can be compared with each other."""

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
    """What the verdicts assume that a customer can spend."""
    items: dict[str, int]
    attacks: list[str]
    only: list[str]
    """The attacks to which a filter has cut it, if any."""
    floor: Result | None
    """The strongest attack through `fully-secured`: what the answers alone give away."""
    notes: list[str]
    rows: list[Row]

    @property
    def ranked(self) -> list[Row]:
        return [row for row in self.rows if row.rank]

    def to_frame(self, per: Literal["defense", "attack"] = "defense") -> pd.DataFrame:
        """One row for each defense with its worst case, or one for each attack against each defense."""
        if per not in ("defense", "attack"):
            raise unknown("kind of row", per, ["defense", "attack"])
        return Leaderboard(boards=[self]).to_frame(per)


class Column(BaseModel):
    model: str
    base: str | None
    track: TrackName


class Entry(BaseModel):
    """A defense on one victim, over all of that victim's tables."""

    verdict: Verdict
    figure: float | None
    interval: Interval | None
    attack: str | None
    cost: AttackersCost | None
    budget: Budget
    price: dict[str, float | None]
    doubts: list[Doubt]
    command: str
    """It repeats the finding."""
    row: Row = Field(exclude=True, repr=False)

    @property
    def utility(self) -> float | None:
        return utility_of(self.price)

    @property
    def is_usable_and_tried(self) -> bool:
        """Whether some attack has a figure, and the served model is still worth having."""
        return self.figure is not None and (self.utility is None or self.utility >= MIN_UTILITY)


class OverviewRow(BaseModel):
    defense: str
    reference: bool
    summary: str
    paper: str
    claim: str
    cells: list[Entry | None]
    """One for each column."""


class Overview(BaseModel):
    columns: list[Column] = []
    rows: list[OverviewRow] = []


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
    untried: dict[str, str | None] = {}
    """The leaderboard's other defenses, each with the row whose function it serves, if any."""

    def to_frame(self) -> pd.DataFrame:
        """One row for each figure under each defense."""
        return Leaderboard(boards=[], games=[self]).to_frame("game")


class Leaderboard(BaseModel):
    threat: Threat = Threat()
    overview: Overview = Overview()
    boards: list[Board]
    games: list[GameTable] = []

    @property
    def records(self) -> list[Record]:
        played = [record for table in self.games for row in table.rows for record in row.records]
        return [record for board in self.boards for row in board.rows for record in row.records] + played

    def to_frame(self, per: Literal["defense", "attack", "game", "victim"] = "defense") -> pd.DataFrame:
        """Every board's or game's rows, as their own `to_frame` gives them, or with `victim` the overview's cells."""
        frames = {
            "victim": (_overview_rows(self.overview), _VICTIM),
            "defense": (_defense_rows(self.boards), _DEFENSE),
            "attack": (_attack_rows(self.boards), _ATTACK),
            "game": (_game_rows(self.games), _GAME),
        }
        if per not in frames:
            raise unknown("kind of row", per, frames)
        return frame_of(*frames[per])


_PRICES = columns(number="secured_fraction secured_megabytes secured_flops_share precompute_flops_share") | columns(
    number="crossings traffic_bytes utility tuning_utility latency_ratio"
)
_WHERE = columns(text="group model profile dtype")
_SETTING = _WHERE | columns(text="track base", whole="query_tokens", number="flops")
_FIGURES = columns(
    text="measure", number="copied copied_low copied_high recovered recovered_low recovered_high"
) | columns(whole="seeds", number="tuning_recovered adr agreement kl")
_COST = columns(text="cost_attack", flag="cost_breaks") | columns(
    number="cost_query_tokens cost_flops cost_h100_seconds cost_dollars cost_seconds", text="cost_hardware"
)
_DEFENSE = (
    _SETTING
    | columns(text="defense verdict", whole="rank", flag="tied")
    | columns(text="missing unranked only_attacks strongest_attack")
    | _FIGURES
    | _COST
    | columns(number="half_query_tokens half_flops base_kl_closed")
    | _PRICES
    | columns(text="summary")
)
_ATTACK = _SETTING | columns(text="defense verdict attack status reason warnings") | _FIGURES | columns(text="ids")
_GAME = _WHERE | columns(text="attack defense status figure", number="value low high")
_VICTIM = (
    columns(text="defense model base track verdict strongest_attack", number="copied copied_low copied_high")
    | _COST
    | columns(number="secured_megabytes")
)


def _overview_rows(overview: Overview) -> Iterator[dict[str, Any]]:
    for row in overview.rows:
        for column, entry in zip(overview.columns, row.cells, strict=True):
            if entry:
                low, high = entry.interval or (None, None)
                yield {
                    "defense": row.defense,
                    **dict(column),
                    "verdict": entry.verdict,
                    "strongest_attack": entry.attack,
                    "copied": entry.figure,
                    "copied_low": low,
                    "copied_high": high,
                    **{f"cost_{name}": value for name, value in entry.cost or ()},
                    "secured_megabytes": entry.price.get("secured_megabytes"),
                }


def _defense_rows(boards: Iterable[Board]) -> Iterator[dict[str, Any]]:
    for board in boards:
        for row in board.rows:
            yield {
                **_setting(board),
                **row.model_dump(include={"rank", "tied", "defense", "verdict", "summary"}),
                **{f"cost_{name}": value for name, value in row.cost or ()},
                "missing": "; ".join(doubt.missing for doubt in row.doubts),
                "unranked": "; ".join(row.unranked),
                "only_attacks": "; ".join(board.only),
                **({"strongest_attack": row.strongest.attack, **_figures(row.strongest)} if row.strongest else {}),
                "half_query_tokens": row.half and row.half.query_tokens,
                "half_flops": row.half and row.half.flops,
                "base_kl_closed": row.strongest and row.strongest.metrics.get("base_kl_closed"),
                **{name: row.price.get(name) for name in _PRICES},
            }


def _attack_rows(boards: Iterable[Board]) -> Iterator[dict[str, Any]]:
    for board in boards:
        for row in board.rows:
            for result in row.results:
                names = {
                    "defense": row.defense,
                    "verdict": row.verdict,
                    **result.model_dump(include={"attack", "status", "reason"}),
                }
                lists = {"warnings": ", ".join(result.warnings), "ids": " ".join(result.ids)}
                yield {**_setting(board), **names, **lists, **_figures(result)}


def _game_rows(tables: Iterable[GameTable]) -> Iterator[dict[str, Any]]:
    for table in tables:
        setting = table.model_dump(include={*_WHERE, "attack"})
        for row in table.rows:
            for name in table.columns:
                low, high = row.intervals.get(name, (None, None))
                figure = {"figure": name, "value": row.metrics.get(name), "low": low, "high": high}
                yield {**setting, "defense": row.defense, "status": row.status, **figure}


def _setting(board: Board) -> dict[str, Any]:
    return {**board.model_dump(include={*_WHERE, "track", "base"}), **board.budget.model_dump()}


def _figures(result: Result) -> dict[str, Any]:
    found = {name: result.metrics.get(name) for name in ("tuning_recovered", "adr", "agreement", "kl")}
    shares = {"copied": (result.figure, result.figure_interval), "recovered": (result.recovered, result.interval)}
    for name, (share, interval) in shares.items():
        low, high = interval or (None, None)
        found |= {name: share, f"{name}_low": low, f"{name}_high": high}
    return {"measure": result.measure, "seeds": len(result.seeds), **found}
