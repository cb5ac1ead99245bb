"""The result of one cell. Ratios and scores are fractions. docs/reference/formats.md describes each field."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from bench.api.budget import Budget
from bench.common.errors import unknown
from bench.records.frames import columns, frame_of

if TYPE_CHECKING:
    import pandas as pd

SCHEMA = 3
WRONG_INPUT = "Wrong input: "
"""Opens the reason of a cell that failed for a mistake that shows only once the model is loaded."""
COPY = "copy"
"""The default game."""
CUSTOMIZE = "customize"
"""In the place of the attack and of its game, where a cell measures a customer's fine-tuning."""
Interval = tuple[float, float]


class Section(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, serialize_by_alias=True, validate_by_name=True)


class PluginUse(Section):
    name: str
    params: dict[str, Any]
    version: int
    label: str
    """The name, with the parameters that differ from the profile's."""
    summary: str = ""


class DefenseUse(PluginUse):
    paper: str = ""
    claim: str = ""
    secured_layers: list[int] = []
    secured_fraction: float | None = None
    releases: bool | None = None
    """Whether the customer gets transformed weights; None where the cell ended before its defense was deployed."""
    changes_output: bool | None = None
    """Whether a `Transform` changes the logits that are served."""
    scheme: str | None = None
    """The name under which attacks aim at its release or its changed output, if it has either."""
    served: str | None = None
    """A hash of the function that is served."""
    notes: dict[str, Any] = {}


class AttackUse(PluginUse):
    needs: list[str] = []
    aims: list[str] = []
    game: str
    black_box: bool = False
    columns: list[str] = []
    notes: dict[str, Any] = {}


class Cost(Section):
    query_tokens: int = 0
    flops: float = 0
    seconds: float = 0
    steps: int = 0


class Score(Section):
    victim: float
    deployed: float
    replica: float
    base: float | None = None
    chance: float
    n: int
    total: int
    ratio: float | None
    """None where the row doesn't count towards the ADR: it is no accuracy, or the victim scores 0."""
    above_chance: bool
    """Whether the row counts towards `recovered`."""
    metric: str
    domain: str | None
    partial_source: bool
    prompts: str

    @property
    def accuracy(self) -> bool:
        """Whether the scores are means of item scores from 0 to 1."""
        return self.ratio is not None or self.above_chance or self.victim == 0


class Items(Section):
    index: list[int]
    weight: list[float] | None = None
    victim: list[float]
    deployed: list[float]
    replica: list[float]
    base: list[float] | None = None


class Tuning(Section):
    """What `tuning_recovered` rests on."""

    basis: Literal["scores", "eval-data", "chats", "fidelity"]
    """The tasks' scores, or else the KL on one of three kinds of held-out text."""
    rows: list[str] = []
    """Those on which the victim clearly beats the better of its base and chance."""
    chance: dict[str, float] = {}
    """The score of guessing, for each of those rows on which the base is below it. The lead counts from there."""
    texts: str | None = None
    """A hash of the held-out texts."""
    base_kl: list[float] = []
    deployed_kl: list[float] = []
    replica_kl: list[float] = []
    """Each text's KL from the victim, summed over its answer."""


class CurvePoint(Section):
    stage: str
    step: int
    loss: float
    lr: float
    query_tokens: int
    flops: float


class Milestone(Section):
    """The replica, scored on the way."""

    label: str
    brief: bool
    """Taken by the harness at a share of the budget, on fewer items, rather than offered by the attack."""
    query_tokens: int
    flops: float
    n: int
    metrics: dict[str, float | None]
    interval: Interval | None


class QueryUse(Section):
    name: str
    digest: str
    composition: dict[str, int]
    missing: list[str]
    overlap_removed: int = 0


class Provenance(Section):
    command: str
    settings: dict[str, Any]
    """Those that differ from the profile's, with each path cut to its last name."""
    matrix: str | None = None
    """Names the run that made this record."""
    created: str
    versions: dict[str, str]
    hardware: str
    autocast: bool
    model_digest: str
    model_revision: str | None
    base_digest: str | None = None
    data: dict[str, str]
    scored_files: str | None = None
    """A hash of the user's own files of items and of tasks, whatever the limit. None if there are none."""
    private: bool
    """The model is local or the data is the user's own, so nothing is uploaded unless they ask."""


class Record(Section):
    schema_version: int = Field(default=SCHEMA, alias="schema")
    id: str
    code: str
    group: str
    """Only records of one group can be compared."""
    status: Literal["ok", "failed", "not_applicable"]
    reason: str | None = None
    model: str
    parameters: int
    base: str | None = None
    profile: str
    seed: int
    dtype: str
    budget: Budget
    defense: DefenseUse
    attack: AttackUse
    queries: list[QueryUse]
    cost: Cost = Cost()
    scores: dict[str, Score] = {}
    metrics: dict[str, float | None] = {}
    intervals: dict[str, Interval] = {}
    domains: dict[str, float] = {}
    price: dict[str, float | None] = {}
    warnings: list[str] = []
    items: dict[str, Items] = {}
    tuning: Tuning | None = None
    evidence: dict[str, list[float]] = {}
    curve: list[CurvePoint] = []
    milestones: list[Milestone] = []
    provenance: Provenance

    def to_frame(self, per: Literal["cell", "task"] = "cell") -> pd.DataFrame:
        """One row with the cell's figures, or one for each task with its scores."""
        return records_frame([self], per)


_NAMES = columns(text="id group model profile dtype defense attack game", whole="seed")
_CELL = (
    _NAMES
    | columns(text="status reason warnings", whole="spent_query_tokens spent_steps")
    | columns(number="spent_flops spent_seconds secured_fraction recovered recovered_low recovered_high")
)
_TASK = _NAMES | columns(
    text="task domain metric", whole="n total", number="chance victim deployed replica base ratio", flag="above_chance"
)


def records_frame(records: Iterable[Record], per: Literal["cell", "task"]) -> pd.DataFrame:
    if per == "cell":
        return frame_of(map(_cell_row, records), _CELL)
    if per != "task":
        raise unknown("kind of row", per, ["cell", "task"])
    rows = (
        {**_names(record), "task": task, **score.model_dump(include=set(_TASK))}
        for record in records
        for task, score in record.scores.items()
    )
    return frame_of(rows, _TASK)


def _names(record: Record) -> dict[str, Any]:
    plugins = {"defense": record.defense.label, "attack": record.attack.label, "game": record.attack.game}
    return {**record.model_dump(include={"id", "group", "model", "profile", "dtype", "seed"}), **plugins}


def _cell_row(record: Record) -> dict[str, Any]:
    row = {
        **_names(record),
        "status": record.status,
        "reason": record.reason,
        "warnings": ", ".join(record.warnings),
        **{f"spent_{name}": value for name, value in record.cost},
        "secured_fraction": record.defense.secured_fraction,
    }
    figures = dict(record.metrics)
    for name, (low, high) in record.intervals.items():
        figures |= {f"{name}_low": low, f"{name}_high": high}
    figures |= {f"price_{name}": value for name, value in record.price.items()}
    # A game names its own metrics, and one called `seed` must not replace the cell's.
    return row | {f"metric_{name}" if name in row else name: value for name, value in figures.items()}
