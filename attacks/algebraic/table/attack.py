from dataclasses import dataclass

import torch
from pydantic import PositiveInt
from torch import Tensor

from bench import Attack, Need, Replica, Target

from ...crops import Cycle, longest, running_text
from ...held_out import HeldOut
from ..linear_solve import solve_linear_parts
from .bottom import Bottom
from .lookup import Lookup, blank, is_fully_secured
from .start import COMPARISONS, Start, choose_start
from .survey import Survey

LENGTH = 128
TEXT_TOKENS = 16_384
SURVEY_SHARE = 0.8
"""The survey's share of the budget. The rest is spent on predicting rows and choosing the start token."""


class Table(Attack):
    """Write down each token's usual output of the secured bottom layers as its embedding. Nothing is trained.

    What the bottom layers put out for a token is mostly a function of that token alone. The secured layers then pass
    their input through, the head keeps the old embeddings, and a start token holds the first position's state.
    """

    name = "table"
    version = 3
    needs = frozenset({Need.PART})

    text_tokens: PositiveInt = TEXT_TOKENS
    """How much ordinary text is asked before the shuffled vocabulary. At most a quarter of the budget."""

    def check_applies(self, target: Target) -> None:
        Bottom(target)

    def run(self, target: Target) -> Replica:
        bottom, replica = Bottom(target), target.replica()
        solve_linear_parts(target, replica, target.parts[1:])
        skip_layers_above(target, replica)
        tabulate(target, replica, bottom, HeldOut(target, COMPARISONS), SURVEY_SHARE, self.text_tokens)
        return replica


def skip_layers_above(target: Target, replica: Replica) -> dict[str, Tensor]:
    """Make the higher secured layers pass their input through, and return the weights that they had.

    Unknown layers do less harm that way than with random weights.
    """
    parts = [part for part in target.parts[1:] if not part.module and is_fully_secured(target, part)]
    names = [name for part in parts for name in target.anatomy.weights(part) if name not in target.anatomy.head_weights]
    before = replica.copy_of(names)
    blank(target, replica, names)
    return before


@dataclass(frozen=True)
class Tabulated:
    """The result of `tabulate`, which training over the table starts from."""

    lookup: Lookup
    counts: Tensor
    """How many outputs each token's row is worth."""
    start: Start | None
    text: Cycle
    """The query text, from where the survey stopped reading."""


@torch.no_grad()
def tabulate(
    target: Target,
    replica: Replica,
    bottom: Bottom,
    held_out: HeldOut,
    share: float,
    text_tokens: int = TEXT_TOKENS,
    twice: bool = False,
) -> Tabulated:
    """Turn the replica's bottom layers into a look-up table, with at most `share` of the remaining budget."""
    meter, text = target.meter, running_text(target.queries, target.codec.start, target.generator)
    tokens = int(share * min(meter.tokens_left, meter.flops_left / bottom.price, 2**31))
    lookup = Lookup(target, replica, bottom.part.last, longest(target, min(LENGTH, max(tokens // 8, 4))))
    survey = Survey(target, bottom, lookup, text)
    survey.ask(tokens, text_tokens, twice)
    lookup.write(survey.rows(), text.values[:4096])
    return Tabulated(lookup, survey.counts, choose_start(target, replica, bottom, lookup, text, held_out), text)
