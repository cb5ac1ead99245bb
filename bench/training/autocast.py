"""Deciding whether a model can train under bfloat16 autocast, whose rounding ruins the output of some models."""

from functools import partial

import torch

from bench.models.batch import Batch, Query
from bench.models.codec import Codec
from bench.models.forward import Network
from bench.models.weights import LazyTensors, copy_with_weights
from bench.training.fresh_replica import as_replica_holds
from bench.training.losses import kl_divergence

MOST_KL = 0.02
"""The most that autocast may change a model's output, in nats a token.

It changes SmolLM2-135M's by about 0.001, and pythia-70m's, whose logits are near 1,000, by over 1.
"""
TEXT = (
    "The ferry leaves the harbour at seven, and the crossing takes about two hours in calm weather. In winter it often "
    "waits for the fog to lift, so the islanders keep a week's bread and milk at home. The school has 14 pupils and "
    "one teacher, who also sorts the post. Visitors come in June for the seabirds, which nest on the northern cliffs."
)


@torch.no_grad()
def tolerates_autocast(victim: Network, codec: Codec, longest: int) -> bool:
    """Whether a perfect copy of the victim would give nearly the same output under autocast as in float32.

    If not, even that copy would have a large loss, and an attack that trains would be weaker than a customer's.
    At most `longest` tokens are read.
    """
    net, anatomy = victim.net, victim.anatomy
    if net.dtype == torch.bfloat16:  # The victim is itself rounded so.
        return True
    weights = LazyTensors([name for name, _ in net.named_parameters()], partial(as_replica_holds, net, anatomy))
    copy = Network(copy_with_weights(net, weights), anatomy)
    batch = Batch([Query(tuple(codec.encode(TEXT)[:longest]))])
    exact = copy.run(anatomy.whole, batch)
    with torch.autocast(net.device.type, torch.bfloat16):
        rounded = copy.run(anatomy.whole, batch)
    return kl_divergence(exact.float(), rounded.float()).mean().item() <= MOST_KL
