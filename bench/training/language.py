"""Fine-tuning on plain text."""

from collections.abc import Sequence

from bench.api.replica import Replica
from bench.models.batch import Batch
from bench.training.loop import Stage
from bench.training.losses import next_token_loss
from bench.training.optim import Schedule, adamw


def language_stage(name: str, replica: Replica, batches: Sequence[Batch], lr: float, epochs: int) -> Stage[None]:
    """Make a stage that trains every weight to predict the batches' next tokens, with no query to the target."""
    return Stage(
        name=name,
        batches=batches,
        ask=lambda _: None,
        loss=lambda batch, _: replica.losses(batch, lambda rows, logits: next_token_loss(batch, logits, rows.start)),
        weights=list(replica.weights),
        optimizer=adamw(lr),
        schedule=Schedule("linear"),
        epochs=epochs,
        clip=1.0,
    )
