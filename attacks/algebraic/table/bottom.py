"""The secured part at the bottom of a model, as a function of the tokens."""

from functools import cached_property

import torch
from torch import Tensor

from bench import EMBED, Batch, NotApplicable, Part, Replica, Target

from ...crops import flops_per_token


def is_at_bottom(part: Part, layers: int) -> bool:
    """Whether a table can replace this part and the public layers below it.

    Those layers must be few, and the part must end in the model's lower half.
    """
    return part.first <= 0 or (2 * part.first <= part.last + 1 and 2 * part.last < layers)


class Bottom:
    """The lowest secured part. Raises `NotApplicable` if a table can't replace it."""

    def __init__(self, target: Target) -> None:
        if not target.parts or target.parts[0].module or target.parts[0].last == target.anatomy.num_layers:
            raise NotApplicable("no secured part of whole layers ends short of the head")
        self._target, self.part = target, target.parts[0]
        if not is_at_bottom(self.part, target.anatomy.num_layers):
            raise NotApplicable("the secured layers are not at the bottom")
        self.price = max(flops_per_token(target, Part(EMBED, self.part.last), 128), 1)
        """The FLOPs of asking about one token."""
        self.weights = target.anatomy.weights(Part(EMBED, self.part.last))
        """The names of the weights that a table replaces."""

    @torch.no_grad()
    def outputs(self, batch: Batch) -> Tensor:
        """Query the served model for the hidden states that leave the part."""
        target, part = self._target, self.part
        if len(target.parts) == 1:
            return target.observe(batch)[0].left.read()
        # `observe` would also be charged for the layers up to the other parts.
        inputs = None if part.first == EMBED else self._public.run(Part(EMBED, part.first - 1), batch)
        return target.query(part, batch, inputs).read()

    @cached_property
    def _public(self) -> Replica:
        return self._target.replica()
