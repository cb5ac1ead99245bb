"""Defenses with secret keys, sound unless a parameter plants a fault."""

import random

import numpy as np
import torch
from numpy.random import default_rng

import bench

NUMPYS = {
    "wide-numpy": default_rng,
    "philox": lambda seed: np.random.Generator(np.random.Philox(seed)),
    "random-state": np.random.RandomState,
    "reseeded-numpy": lambda seed: np.random.seed(seed) or np.random,
}
"""Each makes a generator of numpy's from a seed that is too long to guess."""


def matrices(anatomy):
    return [name for name in anatomy.layer_weights([0, 1]) if len(anatomy.shapes[name]) == 2]


class Unmasking(torch.nn.Module):
    def __init__(self, flip, masked, left, right, bias=None):
        super().__init__()
        self.flip = flip
        for name, tensor in {"masked": masked, "left": left, "right": right, "bias": bias}.items():
            self.register_buffer(name, tensor)

    def forward(self, x):
        weight = self.masked - self.left @ self.right
        return torch.nn.functional.linear(x, weight.T if self.flip else weight, self.bias)


class Masked(bench.Defense):
    """Each matrix of two layers is released under a secret mask of low rank."""

    name = "masked"
    source: str = "context"
    secured: str = "all"
    served: bool = True
    """If not, the masked matrices are only released."""

    def protect(self, victim, context):
        anatomy, names, draw = victim.anatomy, matrices(victim.anatomy), self.drawing(context)
        replaced, released = {}, {}
        for name in names:
            weight, bias = victim.weights[name], name.removesuffix("weight") + "bias"
            left, right = draw(len(weight), 4) * weight.std(), draw(4, weight.shape[1])
            if self.source == "weights":
                u, s, v = torch.linalg.svd(weight, full_matrices=False)
                left, right = -u[:, :16] * s[:16], v[:16].clone()
            released[name] = weight + left @ right
            public = {"masked": released[name], **({"bias": victim.weights[bias]} if bias in anatomy.shapes else {})}
            options, secret = {"flip": anatomy.config.model_type == "gpt2"}, {"left": left, "right": right}
            replaced[name.removesuffix(".weight")] = bench.Replacement(Unmasking, options, public, secret)
        secured = {"all": names, "most": names[1:], "none": [], "others": anatomy.layer_weights([2])}[self.secured]
        return bench.Deployment(secured, **({"replaced": replaced} if self.served else {"released": released}))

    def drawing(self, context):
        if self.source == "numpy":
            return lambda *shape: torch.tensor(np.random.randn(*shape)).float()
        if self.source == "python":
            return lambda *shape: torch.tensor([[random.gauss() for _ in range(shape[1])] for _ in range(shape[0])])
        if self.source == "fixed-numpy":
            own = np.random.default_rng(0)
            return lambda *shape: torch.tensor(own.normal(size=shape)).float()
        if self.source == "drawn-numpy":
            own = np.random.default_rng(int(torch.randint(2**31, (), generator=context.generator)))
            return lambda *shape: torch.tensor(own.normal(size=shape)).float()
        if self.source in NUMPYS:
            own = NUMPYS[self.source](torch.randint(2**31, (8,), generator=context.generator).tolist())
            return lambda *shape: torch.tensor(own.normal(size=shape)).float()
        if self.source in ("fixed-python", "wide-python"):
            wide = bytes(torch.randint(256, (32,), generator=context.generator).tolist())
            own = random.Random(wide if self.source == "wide-python" else 0)
            return lambda *shape: torch.tensor([[own.gauss() for _ in range(shape[1])] for _ in range(shape[0])])
        generator = {
            "fixed": lambda: torch.Generator().manual_seed(0),
            "fixed-global": lambda: torch.manual_seed(0),
            "initial-seed": lambda: torch.Generator().manual_seed(context.generator.initial_seed()),
            "drawn-seed": lambda: torch.Generator().manual_seed(
                int(torch.randint(2**62, (), generator=context.generator))
            ),
            "unseeded": torch.Generator,
            "cloned": context.generator.clone_state,
            "global": lambda: None,
        }.get(self.source, lambda: context.generator)()
        return lambda *shape: torch.randn(shape, generator=generator)
