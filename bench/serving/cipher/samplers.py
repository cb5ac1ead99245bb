"""torch's sampling operators, computed on the host from a cipher's keystream.

Each sampler gets the keystream, the operator's arguments by their names in its schema, and the result that torch gave.
It returns other values of that shape, with the same distribution.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.serving.cipher.keystream import Keystream

Arguments = Mapping[str, Any]
Sampler = Callable[[Keystream, Arguments, Tensor], Tensor]
CHUNK = 2**18
"""How many values are drawn at once. They are float64 until they are stored."""


def _in_chunks(like: Tensor, draw: Callable[[int, slice], Tensor]) -> Tensor:
    """Fill a tensor shaped as `like`, a chunk at a time. `draw` gets a chunk's length and its flat indices."""
    values = torch.empty(like.numel(), dtype=like.dtype, device="cpu")
    for start in range(0, len(values), CHUNK):
        places = slice(start, start + CHUNK)
        values[places] = draw(len(values[places]), places)
    return values.view(like.shape)


def _by_quantiles(stream: Keystream, like: Tensor, quantile: Callable[..., Any], *parameters: float | Tensor) -> Tensor:
    """Inverse transform sampling: `quantile(u, *parameters)` for uniform u. A parameter may differ by element."""
    flat = [p.cpu().expand(like.shape).flatten() if isinstance(p, Tensor) else p for p in parameters]

    def draw(count: int, places: slice) -> Tensor:
        chunk = (p[places].double() if isinstance(p, Tensor) else p for p in flat)
        return torch.as_tensor(quantile(torch.from_numpy(stream.uniform(count)), *chunk), device="cpu")

    return _in_chunks(like, draw)


def _normal_quantile(u: Tensor, mean: float | Tensor, std: float | Tensor) -> Tensor:
    return u.mul_(2).sub_(1).erfinv_().mul_(std * math.sqrt(2)).add_(mean)


def _uniform(stream: Keystream, given: Arguments, like: Tensor) -> Tensor:
    if like.is_complex():
        return torch.view_as_complex(_uniform(stream, given, torch.view_as_real(like)))
    low, high = given.get("from", 0.0), given.get("to", 1.0)
    values = _by_quantiles(stream, like, lambda u: u.mul_(high - low).add_(low))
    start, end = values.new_tensor([low, high])
    return values.clamp_(max=end.nextafter(start))  # Rounding must not reach the upper end.


def _normal(stream: Keystream, given: Arguments, like: Tensor) -> Tensor:
    mean, std = given.get("mean", 0.0), given.get("std", 1.0)
    if like.is_complex():
        parts = _normal(stream, {"std": math.sqrt(0.5)}, torch.view_as_real(like))
        return torch.view_as_complex(parts).to(like.device) * std + mean
    return _by_quantiles(stream, like, _normal_quantile, mean, std)


def _log_normal(stream: Keystream, given: Arguments, like: Tensor) -> Tensor:
    return _by_quantiles(stream, like, lambda u: _normal_quantile(u, given["mean"], given["std"]).exp_())


def _exponential(stream: Keystream, given: Arguments, like: Tensor) -> Tensor:
    return _by_quantiles(stream, like, lambda u: -u.log_() / given["lambd"])


def _cauchy(stream: Keystream, given: Arguments, like: Tensor) -> Tensor:
    return _by_quantiles(stream, like, lambda u: given["median"] + given["sigma"] * (math.pi * (u - 0.5)).tan_())


def _geometric(stream: Keystream, given: Arguments, like: Tensor) -> Tensor:
    return _by_quantiles(stream, like, lambda u: (u.log_() / math.log1p(-given["p"])).ceil_())


def _bernoulli(stream: Keystream, given: Arguments, like: Tensor) -> Tensor:
    return _by_quantiles(stream, like, torch.lt, given.get("p", given["self"]))


def _poisson(stream: Keystream, given: Arguments, like: Tensor) -> Tensor:
    from scipy.stats import poisson

    return _by_quantiles(stream, like, partial(_on_arrays, poisson.ppf), given["self"])


def _binomial(stream: Keystream, given: Arguments, like: Tensor) -> Tensor:
    from scipy.stats import binom

    return _by_quantiles(stream, like, partial(_on_arrays, binom.ppf), given["count"], given["prob"])


def _gamma(stream: Keystream, given: Arguments, like: Tensor) -> Tensor:
    from scipy.stats import gamma

    values = _by_quantiles(stream, like, partial(_on_arrays, gamma.ppf), given["self"])
    return values.clamp_(min=torch.finfo(like.dtype).tiny)


def _on_arrays(function: Callable[..., Any], *tensors: Tensor) -> Any:
    return function(*(tensor.numpy(force=True) for tensor in tensors))


def _dirichlet(stream: Keystream, given: Arguments, like: Tensor) -> Tensor:
    gammas, limits = _gamma(stream, given, like.double()), torch.finfo(like.dtype)
    return (gammas / gammas.sum(-1, keepdim=True)).clamp_(limits.tiny, 1 - limits.eps / 2)


def _integers(stream: Keystream, given: Arguments, like: Tensor) -> Tensor:
    low, end = given.get("low", given.get("from", 0)), given.get("high", given.get("to"))
    if end is not None:
        high = int(end) - 1
    elif like.is_floating_point():
        high = round(2 / torch.finfo(like.dtype).eps)  # Up to here it holds every integer.
    else:
        high = 1 if like.dtype == torch.bool else torch.iinfo(like.dtype).max
    return _in_chunks(like, lambda count, _: torch.from_numpy(stream.integers(low, high, count)))


def _permutation(stream: Keystream, given: Arguments, like: Tensor) -> Tensor:
    return torch.from_numpy(np.argsort(stream.words(like.numel()), kind="stable"))


def _multinomial(stream: Keystream, given: Arguments, like: Tensor) -> Tensor:
    weights = given["self"].cpu().double()
    if given["replacement"]:
        ends = weights.cumsum(-1)
        return torch.searchsorted(ends, _uniform(stream, {}, like.double()) * ends[..., -1:])
    # Each category arrives after an exponential time, at the rate of its weight. The first to arrive are drawn.
    return (weights / _exponential(stream, {"lambd": 1.0}, weights)).topk(given["num_samples"]).indices


SAMPLERS: dict[str, Sampler] = {
    **dict.fromkeys(["rand", "rand_like", "uniform"], _uniform),
    **dict.fromkeys(["randn", "randn_like", "normal", "normal_functional"], _normal),
    **dict.fromkeys(["randint", "randint_like", "random"], _integers),
    "randperm": _permutation,
    "multinomial": _multinomial,
    "bernoulli": _bernoulli,
    "binomial": _binomial,
    "cauchy": _cauchy,
    "exponential": _exponential,
    "geometric": _geometric,
    "log_normal": _log_normal,
    "poisson": _poisson,
    "standard_gamma": _gamma,
    "sample_dirichlet": _dirichlet,
}
"""The sampler for each operator, by the operator's name without leading or trailing underscores."""
