"""Finding the neurons of a deep layer's MLP.

On real states a stand-in learns to imitate the MLP there, and errs on text of another kind. White noise stirs every
neuron alike. After some hundreds of steps on it, the stand-in's neurons turn into the victim's own, one after another.
"""

from collections.abc import Callable
from dataclasses import replace

from bench import Answer, Batch, Exchange, Replica, Schedule, Stage, Target, train

from .probes import Pool

FEWEST_STEPS = 600
"""The fewest steps of `hidden_size` tokens at which Gaussian inputs teach more than real states."""
SHARE, EPOCHS = 0.8, 3
RATE, SHRINKING = 1.4, 0.5
"""Factors on the learning rate and on the initial weights. Both make the neurons align sooner."""


def affords_neurons(target: Target, token_steps: float) -> bool:
    """Whether one layer is secured, with no mask, and the budget allows enough steps on white noise."""
    in_one_layer = target.parts[0].first == target.parts[-1].last
    return in_one_layer and not target.masks and token_steps >= FEWEST_STEPS * target.anatomy.hidden_size


def find_neurons(
    target: Target,
    replica: Replica,
    pool: Pool,
    tokens: int,
    stage_at: Callable[[list[Batch], float], Stage[list[Exchange]]],
    rate: float,
) -> None:
    """Train the replica on Gaussian inputs, so that its neurons turn into the victim's.

    `stage_at` gives the stage that would learn from real states, and this one takes its loss and optimiser.
    """

    def ask(batch: Batch) -> list[Exchange]:
        noise = zip(target.parts, pool.white_noise(batch.tokens), strict=True)
        return [Exchange(part, Answer.of(inputs), target.query(part, batch, inputs)) for part, inputs in noise]

    usual = stage_at(pool.batches(target.anatomy.hidden_size, int(SHARE * tokens)), RATE * rate)
    weights = [name for name in usual.weights if name.endswith("bias") or name not in target.anatomy.neutral]
    replica.load({name: SHRINKING * weight for name, weight in replica.copy_of(weights).items()})
    schedule = Schedule("constant", warmup=20)
    stage = replace(usual, name="neurons", ask=ask, weights=weights, schedule=schedule, epochs=EPOCHS, share=SHARE)
    train(target, replica, stage)
