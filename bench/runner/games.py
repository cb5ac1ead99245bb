"""What the harness does for a game that an attack brings."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from bench.api.budget import Budget, Meter
from bench.api.deployment import Deployment
from bench.api.replica import Replica
from bench.api.served import Served
from bench.api.target import Queries, Step, Target
from bench.api.victim import Context, GameContext, Progress
from bench.data.folder import DataFolder
from bench.models.batch import Batch, Query
from bench.models.codec import Codec
from bench.models.forward import Network
from bench.training.loop import Stage, train
from bench.training.losses import next_token_loss
from bench.training.optimizers import adamw
from bench.training.schedule import Schedule


class Onlooker:
    """A watcher that scores nothing."""

    def __init__(self, progress: Progress = lambda *_: None) -> None:
        self._progress = progress
        self.latest: Replica | None = None

    def step(self, step: Step, replica: Replica) -> None:
        self.latest = replica
        self._progress(step.stage, step.progress, 1.0)

    def stopped(self, flag: str) -> None: ...

    def offer(self, replica: Replica, label: str, alone: bool) -> None: ...


def for_game(context: Context, network: Network, codec: Codec, data: DataFolder, progress: Progress) -> GameContext:
    return GameContext(context, data.rows, partial(_tune, network, codec, Onlooker(progress)))


def _tune(
    network: Network, codec: Codec, onlooker: Onlooker, samples: Sequence[Query], lr: float, epochs: int, batch: int
) -> dict[str, Tensor]:
    """It is the vendor's work, so no budget pays for it, and no autocast makes it depend on the hardware."""
    target = Target(Served(network, codec, Deployment(), 0), Queries([], []), Meter(Budget()), 0, onlooker)
    copy = target.replica()
    stage: Stage[Any] = Stage(
        name="Tuning the victim",
        batches=Batch.group(samples, batch),
        ask=lambda _: None,
        loss=lambda piece, _: copy.losses(piece, lambda rows, logits: next_token_loss(piece, logits, rows.start)),
        weights=list(copy.weights),
        optimizer=adamw(lr),
        schedule=Schedule("linear"),
        epochs=epochs,
        clip=1.0,
    )
    train(target, copy, stage)
    return {name: copy._read(name) for name in copy.weights}
