"""Learning a deep layer's attention apart from its MLP.

The MLP writes far more than attention does, so its errors drown attention's, which is then hardly learnt. But a layer
normalises what it reads. Scaling a state up leaves attention's output as it is, and makes it too small a part of what
the MLP reads to matter. Between two contexts of one such state, the layer's output differs by attention's alone.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from bench import Answer, Batch, Part, Query, Replica, Target

from .probes import Pool

CONTEXTS = 3
LENGTHS = (2, 4, 8, 16)
"""In a long context nearly all attention goes to the first token, and the rest gets no gradient."""
WITH_FIRST = 0.25
"""The share of contexts that open with a real first token's state."""
LARGEST_SCALE = 256.0


@dataclass(frozen=True)
class Contrast:
    """One query that shows the same states in several contexts, and the layer's answer to it."""

    inputs: Tensor
    rows: Tensor
    """`[CONTEXTS, states]`: where each state stands."""
    answer: Answer


def attention_weights(target: Target) -> list[str]:
    """Name the weights of attention and of the norm before it, if the only secured part is one whole layer."""
    anatomy, layer = target.anatomy, target.parts[0].first
    if target.parts != (Part(layer, layer),) or target.masks:
        return []
    inside = [name for name in anatomy.cuttable if name.startswith(f"{anatomy.layers_name}.{layer}.")]  # As they ran.
    last = next((place for place, name in enumerate(inside) if not anatomy.cuttable[name]), -1)
    return [name for name in target.secured if name.startswith(tuple(f"{module}." for module in inside[: last + 1]))]


class Contrasts:
    """Makes the queries and the loss that train a layer's attention alone."""

    def __init__(self, target: Target, pool: Pool) -> None:
        self._target, self._pool, self._generator, self._part = target, pool, target.generator, target.parts[0]
        # Rounding grows with the scale, and what the MLP notices shrinks with it.
        self._scale = min(torch.finfo(target.public[next(iter(target.public))].dtype).eps ** -0.5, LARGEST_SCALE)

    def apply(self, tokens: int) -> bool:
        """Whether the layer passes a scaled state through. One that normalises its output, or overflows, doesn't."""
        seen = self.ask(self.batch(tokens))
        return bool((seen.answer.read() - seen.inputs).norm() < 0.5 * seen.inputs.norm())

    def batch(self, tokens: int) -> Batch:
        """Return placeholder queries of random short lengths. `ask` supplies their hidden states."""
        queries = []
        while tokens:
            length = LENGTHS[int(torch.randint(len(LENGTHS), (), generator=self._generator))]
            queries.append(Query((0,) * min(length, tokens)))
            tokens -= len(queries[-1])
        return Batch(queries)

    def ask(self, batch: Batch) -> Contrast:
        """Query the layer on a run of real states, once in order and then shuffled."""
        first = (batch.positions == 0) & (torch.rand(batch.tokens, generator=self._generator) < WITH_FIRST)
        free = (~first).nonzero()[:, 0]
        count = len(free) // CONTEXTS
        orders = [torch.arange(count), *(torch.randperm(count, generator=self._generator) for _ in range(CONTEXTS - 1))]
        rows = torch.stack([free[place * count + order] for place, order in enumerate(orders)])
        inputs = self._pool.firsts(batch.tokens)
        inputs[rows] = self._pool.run(count)
        inputs *= self._scale
        return Contrast(inputs, rows, self._target.query(self._part, batch, inputs))

    def error(self, replica: Replica, batch: Batch, seen: Contrast) -> Tensor:
        """Return the replica's relative error in how each state's output differs between its contexts."""
        ours, theirs = replica.run(self._part, batch, seen.inputs), seen.answer.read()
        ours, theirs = ((output - seen.inputs)[seen.rows] for output in (ours, theirs))
        ours, theirs = ours - ours.mean(0), theirs - theirs.mean(0)
        return (ours - theirs).square().sum(-1).flatten() / theirs.square().sum(-1).mean().clamp_min(1e-12)
