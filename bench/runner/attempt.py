"""Running an attack against a deployment, inside its budget."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bench.api.budget import MIN_STEPS, Meter
from bench.api.needs import Need
from bench.api.plugin import Attack
from bench.api.target import Queries, Target
from bench.common import distributed
from bench.common.errors import BudgetSpent, NotApplicable
from bench.common.hashing import derive_seed, digest
from bench.models.batch import Query
from bench.models.hardware import fork_rng
from bench.records.schema import Record
from bench.records.store import ANSWERS
from bench.runner.cells import Cell
from bench.runner.games.rules import Deployed
from bench.runner.monitor import ScoreMilestone, TrainingMonitor
from bench.training.checkpoint_store import CheckpointStore, restart_if_not_replayable


def check_needs(attack: Attack, target: Target) -> None:
    for need in Need:
        if need in attack.needs and not target.offers(need):
            raise NotApplicable(need.value)
    attack.check_applies(target)


def attack_seeded(attack: Attack, target: Target, seed: int) -> Any:
    with fork_rng():
        torch.manual_seed(derive_seed(seed, "global"))
        return attack.run(target)


def checkpoints_of(cell: Cell, record: Record) -> Path:
    """They fit only the code, the precision and the sharding that wrote them. `--force` takes only its own."""
    store = cell.setup.store
    written_by = digest(cell.code, record.provenance.autocast, distributed.world_size(), store.refresh)
    return store.checkpoints(cell.id) / written_by


@dataclass
class Attempt:
    cell: Cell
    deployed: Deployed
    record: Record
    challenge: Callable[[], Any] = lambda: None
    before: Callable[[], None] = lambda: None
    """Called once the attack is known to apply, and before it can have touched anything."""
    milestone: ScoreMilestone | None = None
    """If the replica can be scored on the way, then the last one also stands where the budget ends the attack."""

    def run(self) -> Any:
        """What the attack returns. Its cost, curve and milestones go into the record."""
        return restart_if_not_replayable(checkpoints_of(self.cell, self.record), self._run)

    def _run(self) -> Any:
        cell, record, meter = self.cell, self.record, Meter(self.cell.budget)
        # An attack with a budget of its own draws its own curve.
        shares = cell.setup.settings.milestones if cell.attack.budget_factor() == 1 else []
        monitor = TrainingMonitor(meter, self.deployed.loaded.callbacks, self.milestone, shares)
        target = self._target(meter, monitor)
        check_needs(cell.attack, target)
        self.before()
        monitor.start()
        try:
            outcome = attack_seeded(cell.attack, target, cell.seed)
        except BudgetSpent as spent:
            monitor.stopped(str(spent))
            if not self.milestone or monitor.latest is None:
                raise RuntimeError(f"The budget ended before the attack did. Raise {spent}.") from spent
            outcome = monitor.latest
        finally:
            record.cost, record.curve = monitor.cost(), monitor.curve()
        self.deployed.loaded.check_intact()
        if monitor.starved:
            raise RuntimeError(
                f"The budget ended after {monitor.kept_steps} training steps, under the {MIN_STEPS} that a fair "
                f"attack needs. Raise {monitor.binding}."
            )
        if outcome is None:
            raise TypeError("The attack returned nothing.")
        record.milestones, record.warnings = monitor.milestones, monitor.warnings()
        return outcome

    def _target(self, meter: Meter, monitor: TrainingMonitor) -> Target:
        cell, folder = self.cell, checkpoints_of(self.cell, self.record)
        return Target(
            self.deployed.served,
            self._queries(),
            meter,
            cell.seed,
            monitor,
            base=self.deployed.loaded.base_on_demand(),
            challenge=self.challenge(),
            autocast=self.record.provenance.autocast,
            models={name: model.folder for name, model in cell.models.items()},
            pass_tokens=cell.setup.settings.pass_tokens,
            checkpoints=CheckpointStore(folder if cell.attack.resumable else None, monitor),
            answers=folder / f"{ANSWERS}-{distributed.rank()}",
        )

    def _queries(self) -> Queries:
        cell, corpus = self.cell, self.deployed.loaded.corpus
        lists: list[list[Query]] = []
        caps = [cell.budget, *map(cell.setup.budget.times, cell.attack.mixes().values())]
        for mix, cap, use in zip([cell.setup.queries, *cell.mixes.values()], caps, self.record.queries, strict=True):
            queries, use.overlap_removed = corpus.train(mix, cap.query_tokens)
            lists.append(random.Random(derive_seed(cell.seed, "order")).sample(queries, len(queries)))
        return Queries(lists[0], corpus.validation, dict(zip(cell.mixes, lists[1:], strict=True)))
