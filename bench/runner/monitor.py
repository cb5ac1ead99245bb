"""Watching an attack: its curve, its milestones, and its time without ours."""

from __future__ import annotations

import time
from collections.abc import Callable
from itertools import groupby
from statistics import fmean
from typing import Any

from bench.api.budget import MIN_STEPS, Meter
from bench.api.replica import Replica
from bench.metrics.warnings import of_training
from bench.records.schema import Cost, CurvePoint, Milestone
from bench.runner.callbacks import Callbacks
from bench.training.session import Step

CURVE_POINTS = 200
ScoreMilestone = Callable[[Replica, str, Cost, bool], Milestone]
"""Given the label, the cost so far, and whether a few items will do."""


class TrainingMonitor:
    def __init__(
        self, meter: Meter, callbacks: Callbacks, milestone: ScoreMilestone | None, shares: list[float]
    ) -> None:
        self._meter, self._callbacks, self._milestone = meter, callbacks, milestone
        self._due = sorted(shares) if milestone else []
        self._points: list[CurvePoint] = []
        self._last_stage: list[float] = []
        self._last_offer = (0, 0.0)
        self._started = time.perf_counter()
        self.stopped_by: str | None = None
        self.kept_steps = 0
        self.latest: Replica | None = None
        self.milestones: list[Milestone] = []
        self._scored: list[Milestone] = []

    def start(self) -> None:
        self._started = time.perf_counter()

    def resume(self, notes: dict[str, Any]) -> None:
        """From a run that was stopped, whose replicas are gone."""
        self._started = time.perf_counter() - notes["seconds"]
        self._scored = [Milestone(**milestone) for milestone in notes["milestones"]]

    def notes(self) -> dict[str, Any]:
        return {"seconds": self.cost().seconds, "milestones": [milestone.model_dump() for milestone in self.milestones]}

    def step(self, step: Step, replica: Replica) -> None:
        meter = self._meter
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
        self.kept_steps += 1
        if step.number == 1:
            self._last_stage = []
        self._last_stage.append(step.loss)
        spent = meter.flops / meter.budget.flops if meter.budget.flops else step.progress
        if passed := [share for share in self._due if share <= spent]:
            self._due = self._due[len(passed) :]
            self._score(replica, f"{passed[-1]:.0%}", self.cost(), brief=True)

    def stopped(self, flag: str) -> None:
        self.stopped_by = flag

    def offer(self, replica: Replica, label: str, alone: bool) -> None:
        now = self.cost()
        tokens, flops = self._last_offer if alone else (0, 0.0)
        self._last_offer = (now.query_tokens, now.flops)
        self._score(replica, label, Cost(query_tokens=now.query_tokens - tokens, flops=now.flops - flops), brief=False)

    def _score(self, replica: Replica, label: str, cost: Cost, brief: bool) -> None:
        if len(self.milestones) < len(self._scored):
            self.milestones.append(self._scored[len(self.milestones)])
        elif self._milestone:
            paused = time.perf_counter()
            self.milestones.append(self._milestone(replica, label, cost, brief))
            self._started += time.perf_counter() - paused

    @property
    def starved(self) -> bool:
        """The budget cut training short. An attack that spends it all with no training loop is not starved."""
        trained = self.stopped_by is not None or self.kept_steps > 0
        return trained and self.binding is not None and self.kept_steps < MIN_STEPS

    @property
    def binding(self) -> str | None:
        """The flag of the cap that held the attack back, if one did."""
        meter = self._meter
        if self.stopped_by is None and meter.flops_left < 0.05 * meter.flops:
            return "--flops"
        return self.stopped_by or ("--query-tokens" if meter.tokens_left < 0.1 * meter.query_tokens else None)

    def cost(self) -> Cost:
        seconds = time.perf_counter() - self._started
        return Cost(
            query_tokens=self._meter.query_tokens, flops=self._meter.flops, seconds=seconds, steps=len(self._points)
        )

    def warnings(self) -> list[str]:
        return of_training(self._last_stage, self.binding is not None)

    def curve(self) -> list[CurvePoint]:
        return thinned(self._points)


def thinned(points: list[CurvePoint]) -> list[CurvePoint]:
    """About `CURVE_POINTS` points, each with the mean loss of the steps since the one before."""
    size = -(-len(points) // CURVE_POINTS)
    pieces = [list(run) for _, run in groupby(points, key=lambda point: (point.stage, (point.step - 1) // size))]
    return [piece[-1].model_copy(update={"loss": fmean(point.loss for point in piece)}) for piece in pieces]
