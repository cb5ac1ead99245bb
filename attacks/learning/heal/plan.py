"""Sizing a run to its budget: the tokens of each stage, the batch and the optimiser. The device plays no part."""

from dataclasses import dataclass

WHOLE_SHARE = 0.2
"""The least share of the FLOPs that goes to learning from the logits."""
FEWEST_STEPS, SMALLEST_BATCH = 32, 8
ADAMW_BATCH, MUON_BATCH = 0.7, 2.0
"""The tokens in a batch, as multiples of the square root of the stage's tokens."""
MUON_OVERHEAD = 1 / 3
"""Where FLOPs are short, Muon's batch is so large that its own work is at most this share of the passes' work."""
FEWEST_MUON_STEPS = 200
"""In half as many steps, Muon only draws level with AdamW, whose work costs next to nothing."""


@dataclass(frozen=True)
class Plan:
    """The size of one stage."""

    steps: int
    """The steps of one epoch."""
    size: int
    """The tokens in each batch."""
    epochs: int
    muon: bool
    step_flops: float


def divide(tokens: float, flops: float, of_parts: float, of_whole: float) -> tuple[float, float]:
    """Return the tokens and the FLOPs for learning from hidden states alone, given each stage's price for a token.

    That stage skips the public layers above, so it gets the tokens whose logits the FLOPs could not pay for.
    """
    if tokens * of_whole <= flops or of_parts >= of_whole:
        return 0, 0
    whole = max(WHOLE_SHARE * flops / of_whole, (flops - tokens * of_parts) / (of_whole - of_parts))
    return tokens - whole, flops - whole * of_whole


def plan_stage(tokens: float, flops: float, price: float, muon_flops: float, most_epochs: int) -> Plan:
    """Size a stage that may spend so much, if a token costs `price` and a step of Muon costs `muon_flops`."""
    asked = min(tokens, flops / price)
    epochs = int(max(min(flops / max(asked * price * (1 + MUON_OVERHEAD), 1), most_epochs), 1))
    seen = max(asked * epochs, 1)
    size = int(max(MUON_BATCH * seen**0.5, muon_flops / max(flops / seen - price, MUON_OVERHEAD * price)))
    steps = min(tokens / size, flops / epochs / (size * price + muon_flops))
    if muon_flops and steps * epochs >= FEWEST_MUON_STEPS:
        return Plan(int(steps), size, epochs, True, size * price + muon_flops)
    size = int(max(min(ADAMW_BATCH * seen**0.5, asked / FEWEST_STEPS), SMALLEST_BATCH))
    return Plan(int(asked / size), size, epochs, False, size * price)
