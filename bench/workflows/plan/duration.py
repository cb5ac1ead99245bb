"""How long a cell takes."""

from __future__ import annotations

from dataclasses import dataclass

from bench.models.anatomy import Part
from bench.runner.fit.outlook import Outlook, Stretch
from bench.tasks.lm_eval.answers import GENERATION_BATCH_SIZE
from bench.workflows.plan.speed import STEP_BYTES, Speed
from bench.workflows.plan.task_sizes import size_of

START_SECONDS = 12.0
"""Importing the libraries and reading the data."""
HASHED_BYTES = 1.2e9
"""A second. A cell hashes the model about six times, and once for each milestone."""


@dataclass(frozen=True)
class Shared:
    """What earlier cells have done already."""

    started: bool
    victim: bool
    defense: bool


def duration(outlook: Outlook, speed: Speed, shared: Shared, shards: int) -> float:
    """Processes on GPUs share training, calibration and the scoring of likelihoods."""
    settings, outline, whole = outlook.settings, outlook.outline, outlook.sketch.whole
    spread = 1 if outlook.device == "cpu" else shards
    copies = outlook.rules.scores_tasks
    milestones = len(settings.milestones) * any(stretch.work.trains for stretch in outlook.stretches) * copies
    seconds = START_SECONDS * (not shared.started)
    seconds += (6 + milestones) * outlook.shape.parameters * outlook.itemsize / HASHED_BYTES
    if not shared.defense:
        seconds += outline.calibration_tokens * outlook.forward(whole) / speed.inference / spread
    if not outlook.applies:
        return seconds
    seconds += sum(_stretch(outlook, stretch, speed) for stretch in outlook.stretches) / spread
    if copies:
        models: float = (not shared.victim) + (outline.secured is not None)
        models += outline.slowdown * (outline.changes_outputs and not shared.defense)
        models += sum(stretch.work.offers for stretch in outlook.stretches[:-1])
        seconds += models * _scoring(outlook, speed, settings.limit, spread)
        if outlook.attack.budget_factor() == 1:
            few = min(settings.milestone_limit, settings.limit or 10**9)
            seconds += milestones * _scoring(outlook, speed, few, spread)
    return seconds


def _stretch(outlook: Outlook, stretch: Stretch, speed: Speed) -> float:
    work, secured = stretch.work, outlook.outline.secured
    asking = _tokens(outlook, speed, stretch.asked, work.asks, work.generates) * outlook.outline.slowdown
    if not outlook.backward_through(work):
        return asking + _tokens(outlook, speed, stretch.run, work.runs, work.generates)
    flops, trained = outlook.training(work), outlook.parameters(work.trains)
    if secured and work.trains and work.runs == outlook.sketch.whole and work.trains.first >= secured.first > 0:
        flops -= outlook.forward(Part(0, secured.first - 1))  # The served model has run those layers already.
    step = trained * (STEP_BYTES / speed.memory + work.optimizer_flops / speed.products)
    return asking + stretch.run * (flops / speed.training + step / work.step_tokens)


def _tokens(
    outlook: Outlook, speed: Speed, tokens: float, part: Part | None, written: bool, context: float = 0
) -> float:
    """Writing reads all the weights for each token of a batch."""
    reading = outlook.shape.parameters * outlook.itemsize / speed.memory / GENERATION_BATCH_SIZE
    return tokens * (outlook.forward(part, context) / speed.inference + reading * written) if part else 0


def _scoring(outlook: Outlook, speed: Speed, limit: int | None, spread: int) -> float:
    whole, shape, settings = outlook.sketch.whole, outlook.shape, outlook.settings
    seconds = _tokens(outlook, speed, settings.fidelity_tokens, whole, False)
    seconds += settings.fidelity_tokens * shape.head_flops / speed.inference
    for size in map(size_of, [*settings.tasks, *filter(None, [settings.eval_data])]):
        each = _tokens(outlook, speed, size.tokens, Part(0, shape.layers - 1), False, size.context)
        each = (each + size.read * shape.head_flops / speed.inference) / spread
        each += _tokens(outlook, speed, size.written, whole, True, 2 * size.context)
        seconds += each * min(size.items, limit or size.items)
    return seconds
