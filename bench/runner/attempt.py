"""Build an attack's target, run the attack within its budget, and track what it spends."""

from __future__ import annotations

import math
import random
import time
from functools import partial
from itertools import groupby
from statistics import fmean
from typing import Any, Protocol

import torch
from pydantic import BaseModel

from bench.api.budget import MIN_STEPS, Meter
from bench.api.plugin import Attack
from bench.api.replica import Replica
from bench.api.target import Target
from bench.common import distributed
from bench.common.errors import BudgetSpent, InputError
from bench.common.hashing import derive_seed
from bench.metrics.warnings import training_warnings
from bench.models.hardware import fork_rng
from bench.models.peak_memory import PeakMemory
from bench.records.schema import Cost, CurvePoint, Interval, Items, Milestone, QueryUse, Score, Tuning
from bench.records.store import ANSWERS
from bench.runner.budgets import query_supply
from bench.runner.callbacks import Callbacks
from bench.runner.cells import Cell, describe_queries
from bench.runner.chains.log import StepLog
from bench.runner.loaded_victim import Deployed
from bench.runner.settings import Settings
from bench.training.checkpoint_store import CheckpointStore
from bench.training.reference_card import ReferenceCard
from bench.training.session import TrainingStep
from bench.training.target import Queries, ServedTarget

CURVE_POINTS = 200
ADVISED_STEPS = 1.25 * MIN_STEPS
"""If an attack got too few training steps, the error message advises a budget for this many."""
ASSUMED_STEP_TOKENS = 1024
"""The size of a step that this advice assumes if the attack took none."""


class AttackSummary(BaseModel, allow_inf_nan=False):
    """The fields of a record that come from watching the attack run."""

    cost: Cost
    curve: list[CurvePoint]
    milestones: list[Milestone]
    warnings: list[str]
    attack: dict[str, Any] = {}
    """The fields of the record's `attack` that depend on which steps of a chain ran."""


class Results(BaseModel, allow_inf_nan=False):
    """The fields of a record that come from scoring what the attack returned."""

    metrics: dict[str, float | None]
    intervals: dict[str, Interval] = {}
    scores: dict[str, Score] = {}
    items: dict[str, Items] = {}
    domains: dict[str, float] = {}
    tuning: Tuning | None = None
    evidence: dict[str, list[float]] = {}
    warnings: list[str] = []
    price: dict[str, float | None] = {}
    """What scoring adds to the record's `price` (the defense's cost to the vendor), such as its utility."""
    notes: dict[str, Any] = {}
    """The record's `attack.notes`."""


class MilestoneScorer(Protocol):
    """Scores a replica while the attack is still running."""

    def score_milestone(self, replica: Replica, label: str, cost: Cost, brief: bool) -> Milestone: ...


def build_target(
    cell: Cell, deployed: Deployed, monitor: TrainingMonitor, challenge: Any = None
) -> tuple[Target, list[QueryUse]]:
    """Return the attack's view of the deployment, and the record's description of the query sets in it."""
    corpus, folder = deployed.loaded.corpus, cell.checkpoint_folder
    of_mixes = (query_supply(cell.run_budget.scaled(size), cell.setup.shape) for size in cell.attack.mixes().values())
    shuffled, described = [], []
    for mix, tokens in zip(cell.query_sets, [cell.query_supply, *of_mixes], strict=True):
        queries, overlap_removed = corpus.train(mix, tokens)
        shuffled.append(random.Random(derive_seed(cell.seed, "order")).sample(queries, len(queries)))
        described.append(describe_queries(mix, overlap_removed))
    target = ServedTarget(
        deployed.served,
        Queries(shuffled[0], corpus.validation, dict(zip(cell.mixes, shuffled[1:], strict=True))),
        monitor.meter,
        cell.seed,
        monitor,
        base=deployed.loaded.base_on_demand(),
        challenge=challenge,
        autocast=deployed.loaded.autocast,
        models={name: model.folder for name, model in cell.models.items()},
        pass_tokens=cell.setup.settings.pass_tokens,
        checkpoints=CheckpointStore(folder if cell.attack.resumable else None, monitor),
        answers=folder / f"{ANSWERS}-{distributed.rank()}",
        reference=reference_card(cell.setup.settings),
    )
    return target, described


def reference_card(settings: Settings) -> ReferenceCard:
    """Return the GPU that each training stage is made to fit. With the setting `full_training`, it has no limit."""
    return ReferenceCard(math.inf) if settings.full_training else ReferenceCard()


def attack_seeded(attack: Attack, target: Target, seed: int, log: StepLog | None = None) -> Any:
    """Call `attack.run` with torch's global generators seeded, and restore them afterwards."""
    with fork_rng():
        torch.manual_seed(derive_seed(seed, "global"))
        return log.run(attack, target) if log else attack.run(target)


def run_attack(
    cell: Cell, deployed: Deployed, target: Target, monitor: TrainingMonitor, scorer: MilestoneScorer | None = None
) -> tuple[Any, AttackSummary]:
    """Run the cell's attack, and return its result and what it spent.

    Give a `scorer` if the attack makes a copy. Then, if the budget ends the attack, the replica that it last trained
    is returned. Raises `InputError` if the attack got too few training steps, which would make any defense look safe.
    """
    available_tokens = sum(map(len, target.queries)) if scorer else math.inf
    log = StepLog(monitor, partial(_check_not_starved, cell, monitor, available_tokens))
    monitor.start(scorer)
    try:
        outcome = attack_seeded(cell.attack, target, cell.seed, log)
    except BudgetSpent as spent:
        monitor.stopped(str(spent))
        if not scorer or monitor.latest is None:
            raise InputError(f"The budget ended before {cell.labels[1]} did. Raise {spent}.") from spent
        outcome = monitor.latest
    finally:
        monitor.finish()
    deployed.loaded.check_intact()
    log.check_not_starved()
    if outcome is None:
        raise TypeError("The attack returned nothing.")
    return outcome, AttackSummary(
        cost=monitor.cost(),
        curve=monitor.curve(),
        milestones=monitor.milestones,
        warnings=list(dict.fromkeys(monitor.warnings() + log.warnings())),
        attack=log.attack_fields(),
    )


def _check_not_starved(cell: Cell, monitor: TrainingMonitor, available_tokens: float) -> None:
    """Raise `InputError` if a cap or a lack of queries left a replica with under `MIN_STEPS` training steps.

    An attack that trains briefly by choice, or spends its budget outside the training loop, passes. With fewer steps,
    any defense would look safe.
    """
    steps = monitor.step_tokens
    if len(steps) >= MIN_STEPS or not (steps or monitor.stopped_by):
        return
    limit, budget = monitor.binding_cap, cell.run_budget
    if not limit and sum(steps) >= available_tokens / 2:  # It trained on most of its queries.
        cut_by_cap = available_tokens + cell.setup.query_length >= (cell.budget.query_tokens or math.inf)
        limit = "--query-tokens" if cut_by_cap else "--queries"
    if not limit:
        return
    # A short batch counts as part of a step, since a larger budget would first fill it.
    factor = ADVISED_STEPS * max(steps) / sum(steps) if steps else ADVISED_STEPS
    least_tokens = 0 if steps else ADVISED_STEPS * ASSUMED_STEP_TOKENS
    if cell.setup.settings.budget and limit != "--queries":
        fix = f"Raise --budget to about {math.ceil(factor)} times as much"
    elif limit == "--flops":
        # To ask for a token and to train on it cost about four forward passes together.
        flops = max(factor * (budget.flops or 0), 4 * least_tokens * cell.setup.shape.model_flops)
        fix = f"Raise --flops to {flops:.2g}"
    elif limit == "--query-tokens":
        fix = f"Raise --query-tokens to {math.ceil(max(factor * (budget.query_tokens or 0), least_tokens))}"
    else:
        fix = f"Give --queries more rows, about {math.ceil(factor)} times as many"
    raise InputError(
        f"{cell.labels[1]} got {len(steps)} training steps. With under {MIN_STEPS}, an attack makes any defense look "
        f"safe. {fix}, or lower the attack's batch."
    )


class TrainingMonitor:
    """Collects an attack's cost, loss curve and milestones, as the training loop reports each step.

    The time that it takes to score a milestone is left out of the cost.
    """

    def __init__(self, cell: Cell, callbacks: Callbacks) -> None:
        self.meter, self._callbacks = Meter(cell.budget), callbacks
        # An attack with a multiple of the run's budget offers its own milestones.
        self._due = sorted(cell.setup.settings.milestones) if cell.attack.budget_factor() == 1 else []
        self._scorer: MilestoneScorer | None = None
        self._points: list[CurvePoint] = []
        self._last_stage_losses: list[float] = []
        self._imposed_low_rank = False
        self._checkpointed_milestones: list[Milestone] = []
        self._started = self._finished = 0.0
        self._memory = PeakMemory(cell.setup.device)
        self.milestones: list[Milestone] = []
        self.stopped_by: str | None = None
        """The flag of the cap that last cut a stage short."""
        self.latest: Replica | None = None
        """The replica that was last trained."""
        self.step_tokens: list[int] = []
        """The number of tokens in each training step whose weights are kept."""

    def start(self, scorer: MilestoneScorer | None) -> None:
        """Start the clock. Without a scorer, there are no milestones."""
        self._scorer, self._started, self._finished = scorer, time.perf_counter(), math.inf
        self._memory.start()

    def finish(self) -> None:
        """Stop the clock, and release the replica so that it can be freed."""
        self._finished, self.latest = time.perf_counter(), None
        self._memory.stop()

    def notes(self) -> dict[str, Any]:
        """Return the state that is saved with each checkpoint."""
        milestones = [milestone.model_dump() for milestone in self.milestones]
        return {**self.cost().model_dump(include={"seconds", "peak_memory"}), "milestones": milestones}

    def resume(self, notes: dict[str, Any]) -> None:
        """Restore an interrupted run's time and milestones, which can't be scored again without their replicas."""
        self._started = time.perf_counter() - notes["seconds"]
        self._memory.include(notes["peak_memory"])
        self._checkpointed_milestones = [Milestone(**milestone) for milestone in notes["milestones"]]

    def step(self, step: TrainingStep, replica: Replica | None) -> None:
        """Add a training step to the curve, and score the replica if a milestone's share of the budget is spent.

        A step that is not `kept` belongs to a learning-rate trial, so it only goes into the curve.
        """
        meter = self.meter
        point = CurvePoint(
            stage=step.stage,
            step=len(self._points) + 1,
            loss=step.loss,
            lr=step.rate,
            query_tokens=meter.query_tokens,
            flops=meter.flops,
        )
        self._points.append(point)
        self._callbacks.emit("stepped", point)
        doing = "Resuming" if step.replayed else "Training"
        self._callbacks.emit("progressed", f"{doing}: {step.stage}", step.progress, 1.0)
        if not step.kept:
            return
        self.latest = replica
        self._imposed_low_rank |= step.imposed_rank is not None
        self.step_tokens.append(step.tokens)
        if step.number == 1:
            self._last_stage_losses = []
        self._last_stage_losses.append(step.loss)
        spent = meter.flops / meter.budget.flops if meter.budget.flops else step.progress
        if replica is not None and (passed := [share for share in self._due if share <= spent]):
            self._due = self._due[len(passed) :]
            self._add_milestone(replica, f"{passed[-1]:.0%}", self.cost(), brief=True)

    def stopped(self, flag: str) -> None:
        """Note that the cap which `flag` sets has cut a stage short."""
        self.stopped_by = flag

    def offer(self, replica: Replica, label: str) -> None:
        """Score a replica that the attack passes to `Target.offer`."""
        self._add_milestone(replica, label, self.cost(), brief=False)

    def _add_milestone(self, replica: Replica, label: str, cost: Cost, brief: bool) -> None:
        if len(self.milestones) < len(self._checkpointed_milestones):
            self.milestones.append(self._checkpointed_milestones[len(self.milestones)])
        elif self._scorer:
            paused = time.perf_counter()
            self.milestones.append(self._scorer.score_milestone(replica, label, cost, brief))
            self._started += time.perf_counter() - paused

    @property
    def binding_cap(self) -> str | None:
        """The flag of the cap that stopped the attack or is nearly spent, or None if there is no such cap."""
        meter = self.meter
        if self.stopped_by is None and meter.flops_left < 0.05 * meter.flops:
            return "--flops"
        return self.stopped_by or ("--query-tokens" if meter.tokens_left < 0.1 * meter.query_tokens else None)

    def cost(self) -> Cost:
        """Return what the attack has spent so far."""
        return Cost(
            query_tokens=self.meter.query_tokens,
            flops=self.meter.flops,
            seconds=min(time.perf_counter(), self._finished) - self._started,
            steps=len(self._points),
            peak_memory=self._memory.bytes,
        )

    def warnings(self) -> list[str]:
        """Return the warnings that the last stage diverged or was still improving, and that a rank was imposed."""
        from_losses = training_warnings(self._last_stage_losses, self.binding_cap is not None)
        return [*from_losses, "low_rank"] if self._imposed_low_rank else from_losses

    def curve(self) -> list[CurvePoint]:
        """Return the loss curve, thinned to about `CURVE_POINTS` points that each hold the mean loss of their steps."""
        size = math.ceil(len(self._points) / CURVE_POINTS)
        pieces = [list(run) for _, run in groupby(self._points, lambda point: (point.stage, (point.step - 1) // size))]
        return [piece[-1].model_copy(update={"loss": fmean(point.loss for point in piece)}) for piece in pieces]
