"""Running a chain's steps in turn, so that no later step loses what the earlier ones found."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from bench.api.plugin import Attack
from bench.api.replica import Replica
from bench.api.target import Target
from bench.common.errors import BudgetSpent, NotApplicable
from bench.runner.chains.chain import none_applies, why_not_applicable
from bench.runner.chains.guard import Guard
from bench.training.target import session_of

Ending = Literal["ran", "skipped", "starved", "diverged"]


@dataclass(frozen=True)
class StepResult:
    """How one step of a chain ended."""

    attack: Attack
    ending: Ending
    kept: bool = False
    """Whether the chain went on from this step's copy."""
    reason: str | None = None
    """Why it was skipped."""


def run_steps(
    steps: Sequence[Attack],
    target: Target,
    replica: Replica | None,
    guarded: bool,
    report: Callable[[StepResult], None] = lambda _: None,
) -> Replica:
    """Run each step that applies, and return the copy. With no `replica`, the first such step makes one.

    If `guarded`, a later step that leaves the copy worse is undone. `report` is called as each step ends.
    """
    reasons: list[str | None] = []
    spent: BudgetSpent | None = None
    guard = Guard(target, len(steps))
    for step in steps:
        try:
            if (reason := why_not_applicable(step, target)) is not None:
                raise NotApplicable(reason)
            if replica is None:
                replica, result = _first(step, target), StepResult(step, "ran", kept=True)
            elif guarded:
                replica, result = _guarded(step, target, replica, guard)
            else:
                replica, result = _refined(step, target, replica), StepResult(step, "ran", kept=True)
        except NotApplicable as error:
            result = StepResult(step, "skipped", reason=str(error))
        except BudgetSpent as error:
            session_of(target).monitor.stopped(str(error))
            spent, result = error, StepResult(step, "starved")
        reasons.append(result.reason)
        report(result)
    if replica is None:
        raise spent or none_applies(steps, reasons)
    return replica


def _first(step: Attack, target: Target) -> Replica:
    """Run a step from nothing. If the budget ends it, return the replica that it last trained."""
    monitor = session_of(target).monitor
    try:
        outcome = step.run(target)
    except BudgetSpent as spent:
        if (outcome := getattr(monitor, "latest", None)) is None:
            raise
        monitor.stopped(str(spent))
    return _as_replica(step, outcome, target, None)


def _refined(step: Attack, target: Target, replica: Replica) -> Replica:
    return _as_replica(step, step.refine(target, replica), target, replica)


def _guarded(step: Attack, target: Target, replica: Replica, guard: Guard) -> tuple[Replica, StepResult]:
    """Run a later step, and return the better of its copy and the earlier one."""
    if set(replica.status.values()) == {"exact"}:
        raise NotApplicable("the copy is exact already")
    earlier, refined = replica, replica
    ending: Ending = "ran"
    try:
        with guard.trying(earlier):
            refined = _refined(step, target, earlier)
    except NotApplicable:
        guard.undo()
        raise
    except FloatingPointError:
        ending = "diverged"
    except BudgetSpent as spent:
        if not guard.is_open:
            raise
        session_of(target).monitor.stopped(str(spent))
    kept = guard.keeps(refined)
    return refined if kept else earlier, StepResult(step, ending, kept)


def _as_replica(step: Attack, outcome: Any, target: Target, replica: Replica | None) -> Replica:
    """Turn what a step returned into a replica whose `status` is up to date."""
    if isinstance(outcome, Replica):
        return outcome
    if not isinstance(outcome, Mapping):
        raise TypeError(f"{step.name} returned {type(outcome).__name__}, not a Replica or weights by name.")
    replica, anatomy = replica or target.replica(), target.anatomy
    ends = [outcome.get(name) for name in (anatomy.token_matrix, anatomy.head_matrix)] if anatomy.tied else [None]
    if all(isinstance(end, Tensor) for end in ends) and not torch.equal(*ends):  # type: ignore[arg-type]
        replica.untie()
    for name, value in outcome.items():
        if not isinstance(value, Tensor) or tuple(value.shape) != anatomy.shapes.get(name):
            raise ValueError(f"{step.name} returned {name!r}, which is no weight of the victim's, or not its shape.")
        # A weight that comes back as the replica had it is still exact, or still random.
        if not torch.equal(value.to(replica.device, torch.float32), replica.copy_of([name])[name]):
            replica.load({name: value})
    return replica
