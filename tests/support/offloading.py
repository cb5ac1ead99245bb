"""The defenses that offload products, on a tiny model that was tuned from a base."""

import targets
import torch

import bench
from bench import testing as tiny
from bench.models.codec import Codec
from bench.models.forward import examine
from bench.serving.served import ServedModel
from bench.training.target import Queries, ServedTarget

UNDONE_BY = {
    **dict.fromkeys(["magnitude", "shadownet", "arrowcloak", "loro", "teeslice"], "mask-strip"),
    **dict.fromkeys(["soter", "translinkguard", "coreguard"], "arrow-match"),
    "groupcover": "group-unmix",
    "bishield": "key-fit",
}
OTHERS = [plugin.name for plugin in bench.Registry().defenses.every() if plugin.name not in UNDONE_BY]


def pair(family="llama", rank=None, size=0.01, **shape):
    """A victim and its base. With a `rank`, only the layers' matrices differ, as under an adapter."""
    net, base, generator = tiny.network(family, **shape), tiny.network(family, **shape), torch.manual_seed(5)
    for name, weight in net.named_parameters():
        if not rank:
            weight.add_(torch.randn(weight.shape, generator=generator), alpha=size)
        elif weight.ndim == 2 and any(part.isdigit() for part in name.split(".")):
            left, right = (torch.randn(side, rank, generator=generator) for side in weight.shape)
            weight.add_(left @ right.T, alpha=size)
    return net, base


def serve(defense, net, base):
    network, codec = examine(net), Codec(tiny.tokenizer())
    victim = bench.Victim(network, codec, weights(base))
    return ServedModel(network, codec, targets.plugin(defense).protect(victim, targets.context(network)), 0)


def target(served, base):
    meter = bench.Meter(bench.Budget())
    return ServedTarget(served, Queries(tiny.queries(8), []), meter, 0, targets.Log(), base=base and weights(base))


def weights(net):
    return dict(net.named_parameters(remove_duplicate=False))
