"""Defenses, attacks and games: the three things that a plugin can be."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from bench.api.needs import Need
from bench.api.parameters import Parameters
from bench.api.workload import Outline, Sizes, Sketch, Work, steps_of

if TYPE_CHECKING:
    from torch import Tensor

    from bench.api.deployment import Deployment
    from bench.api.target import Target
    from bench.api.victim import Context, GameContext, Victim
    from bench.models.inference.predictor import Predictor


Evidence = Mapping[str, list[float]]
"""A game's results item by item, from which its figures follow."""


@dataclass(frozen=True)
class Inputs:
    """What an attack and its game read. Each is found before any cell runs, and hashed into the cell's id."""

    datasets: Sequence[tuple[str, str]] = ()
    """Names and splits in the data folder, for `context.rows`."""
    files: Sequence[str] = ()
    """The user's own."""
    models: Sequence[str] = ()
    """Hub ids or folders, for `target.models`."""


class Plugin(Parameters):
    name: ClassVar[str]
    """Lower-case letters, digits and hyphens."""
    version: ClassVar[int] = 1
    """Raise it when results stop being comparable with earlier ones."""

    @property
    def params(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


def summarise(plugin: type[Plugin]) -> str:
    return " ".join(inspect.cleandoc(plugin.__doc__ or "").partition("\n\n")[0].split())


class Defense(Plugin):
    paper: ClassVar[str] = ""
    claim: ClassVar[str] = ""
    """What its authors say that it achieves. Both are shown on its card."""

    @abstractmethod
    def protect(self, victim: Victim, context: Context) -> Deployment:
        """Decide what the customer gets. Raise `NotApplicable` if this defense can't protect this model."""

    def outline(self, sketch: Sketch) -> Outline | None:
        """What it will probably secure, for `bench plan`."""
        return None

    @classmethod
    def choices(cls, layers: Sequence[float], megabytes: float) -> Sequence[Mapping[str, Any]]:
        """The parameters that `bench recommend` should try for an enclave, given each layer's megabytes."""
        return [{}]


class Attack(Plugin):
    needs: ClassVar[frozenset[Need]] = frozenset()
    aims: ClassVar[frozenset[str]] = frozenset()
    """The schemes whose releases it is made to undo. A release that no tested attack aims at stays `open`."""
    blind: ClassVar[bool] = False
    """True if by design it learns nothing from the deployment, so that `bench check` doesn't expect it to."""
    black_box: ClassVar[bool] = False
    """True if its game's result depends only on what is served, so that defenses which serve the same share one run."""
    resumable: ClassVar[bool] = True
    """False if a stage's loss keeps state of its own, which a run that resumes would skip. It then starts afresh."""

    @abstractmethod
    def run(self, target: Target) -> Any:
        """Attack, drawing all randomness from `target.generator`.

        In the default game, return a `Replica`, or a mapping from names to weights that has every secured one.
        """

    def check_applies(self, target: Target) -> None:
        """Raise `NotApplicable` where `needs` can't say so, before the victim is scored for nothing. Make no query."""

    def game(self) -> Game | None:
        """What is played. None is the default game: copy the model."""
        return None

    def inputs(self) -> Inputs:
        return Inputs()

    def mixes(self) -> Mapping[str, float]:
        """Further query mixes for `target.mix`, each with how many times the run's query cap is read of it."""
        return {}

    def budget_factor(self) -> float:
        """How many times the run's budget this attack gets. Any but 1 sets its results apart from others'."""
        return 1.0

    def workload(self, sketch: Sketch, outline: Outline) -> Sequence[Work] | None:
        """What it will probably compute: for `bench plan`, and so that a starved run is refused early."""
        return None

    def steps(self, sizes: Sizes) -> tuple[float, float] | None:
        """At most how many steps the query cap and the FLOP cap each allow. It follows from `workload`."""
        # The deployment isn't known yet, so the cheapest to attack stand in for it.
        works = (self.workload(sizes.sketch, outline) or () for outline in sizes.sketch.single_layers())
        return max(filter(None, (steps_of(some, sizes) for some in works)), key=min, default=None)


@dataclass(frozen=True)
class Verdict:
    metrics: dict[str, float | None]
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    evidence: Evidence = field(default_factory=dict)


class Game(ABC):
    """Prepares the victim, keeps the secret, sets the challenge and scores the outcome. One object plays one cell."""

    columns: ClassVar[Sequence[str]] = ()
    """The metrics that tables show, each a share. By default all of them, as plain numbers."""

    def prepare(self, victim: Victim, context: GameContext) -> Mapping[str, Tensor]:
        """Weights to change in the victim before the defense sees it, such as those of tuning on members."""
        return {}

    def challenge(self) -> Any:
        """What the attack finds as `target.challenge`."""
        return None

    @abstractmethod
    def score(self, outcome: Any, served: Predictor) -> Verdict:
        """Judge what `Attack.run` returned."""

    def recount(self, evidence: Evidence) -> Verdict | None:
        """The verdict that follows from a record's evidence, for `bench verify`. It is called without `prepare`."""
        return None
