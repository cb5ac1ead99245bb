"""Under the mode, torch's sampling functions keep their distributions and draw from the cipher alone."""

from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats

from bench import InputError
from bench.serving.cipher import samplers
from bench.serving.cipher.keystream import Keystream
from bench.serving.cipher.mode import CipherMode
from bench.serving.keys import Key

N, KEY = 20_000, Key(bytes(32))
UNLIKELY = 1e-7
"""A right sampler fails under one key in ten million. At this N, an error of 2% in its distribution function fails."""


def full(value):
    return torch.full((N,), float(value))


def drawn(draw, key=KEY, seed=0):
    with CipherMode(key, torch.Generator().manual_seed(seed)) as mode:
        return draw(mode.generator)


def into_its_mean(g):
    mean = full(3)
    return torch.normal(mean, 2.0, generator=g, out=mean)


CONTINUOUS = {
    "rand": (lambda g: torch.rand(N, generator=g), stats.uniform()),
    "rand_like": (lambda g: torch.rand_like(full(0)), stats.uniform()),
    "uniform_": (lambda g: torch.empty(2, N).T[:, 0].uniform_(-3, 5, generator=g), stats.uniform(-3, 8)),
    "complex rand": (lambda g: torch.rand(N, dtype=torch.cfloat, generator=g).imag, stats.uniform()),
    "randn": (lambda g: torch.randn(N, generator=g, dtype=torch.float64), stats.norm()),
    "randn out": (lambda g: torch.randn(N, generator=g, out=torch.empty(0)), stats.norm()),
    "randn_like": (lambda g: torch.randn_like(full(0)), stats.norm()),
    "complex randn": (lambda g: torch.randn(N, dtype=torch.cfloat, generator=g).real, stats.norm(0, 0.5**0.5)),
    "normal_": (lambda g: full(0).normal_(3, 2, generator=g), stats.norm(3, 2)),
    "normal of numbers": (lambda g: torch.normal(3, 2, (N,), generator=g), stats.norm(3, 2)),
    "normal by entry": (
        lambda g: torch.normal(torch.arange(N) * 1.0, full(2), generator=g) - torch.arange(N),
        stats.norm(0, 2),
    ),
    "normal into its mean": (into_its_mean, stats.norm(3, 2)),
    "log_normal_": (lambda g: full(0).log_normal_(generator=g), stats.lognorm(2, scale=np.e)),
    "exponential_": (lambda g: full(0).exponential_(4, generator=g), stats.expon(scale=0.25)),
    "cauchy_": (lambda g: full(0).cauchy_(1, 3, generator=g), stats.cauchy(1, 3)),
    "trunc_normal_": (lambda g: torch.nn.init.trunc_normal_(full(0), generator=g), stats.truncnorm(-2, 2)),
    "Laplace": (lambda g: torch.distributions.Laplace(0.0, 2.0).sample([N]), stats.laplace(0, 2)),
    "Gamma": (lambda g: torch.distributions.Gamma(0.7, 2.0).sample([N]), stats.gamma(0.7, scale=0.5)),
    "Beta": (lambda g: torch.distributions.Beta(2.0, 5.0).sample([N]), stats.beta(2, 5)),
    "random_ of int64": (lambda g: full(0).long().random_(generator=g), stats.uniform(0, 2.0**63)),
    "random_ of float32": (lambda g: full(0).random_(generator=g), stats.uniform(0, 2**24)),
    "random_ of 64 bits": (
        lambda g: full(0).long().random_(-(2**63), None, generator=g),
        stats.uniform(-(2.0**63), 2.0**64),
    ),
}
WEIGHTS = torch.tensor([1.0, 0, 3, 6])
BY_WEIGHT = stats.rv_discrete(values=([0, 2, 3], [0.1, 0.3, 0.6]))
SECOND = stats.rv_discrete(values=([0, 2, 3], [0.3 / 7 + 0.6 / 4, 0.3 / 9 + 1.8 / 4, 0.6 / 9 + 1.8 / 7]))
DISCRETE = {
    "randint": (lambda g: torch.randint(-5, 6, (N,), generator=g, dtype=torch.int32), stats.randint(-5, 6)),
    "randint_like": (lambda g: torch.randint_like(full(0), 3), stats.randint(0, 3)),
    "random_ to": (lambda g: full(0).random_(5, generator=g), stats.randint(0, 5)),
    "random_ of bool": (lambda g: full(0).bool().random_(generator=g), stats.bernoulli(0.5)),
    "bernoulli": (lambda g: torch.bernoulli(full(0.2), generator=g), stats.bernoulli(0.2)),
    "bernoulli_": (lambda g: full(0).bernoulli_(generator=g), stats.bernoulli(0.5)),
    "bernoulli_ by entry": (lambda g: full(0).bernoulli_(full(0.9), generator=g), stats.bernoulli(0.9)),
    "dropout": (lambda g: torch.nn.functional.dropout(full(0.75), 0.25), stats.bernoulli(0.75)),
    "a GPU's dropout": (lambda g: torch.native_dropout(full(0.75), 0.25, True)[0], stats.bernoulli(0.75)),
    "geometric_": (lambda g: full(0).geometric_(0.3, generator=g), stats.geom(0.3)),
    "poisson": (lambda g: torch.poisson(full(4), generator=g), stats.poisson(4)),
    "binomial": (lambda g: torch.binomial(full(9), full(0.3), generator=g), stats.binom(9, 0.3)),
    "multinomial": (lambda g: torch.multinomial(WEIGHTS, N, True, generator=g), BY_WEIGHT),
    "first of two": (lambda g: torch.multinomial(WEIGHTS.expand(N, 4), 2, generator=g)[:, 0], BY_WEIGHT),
    "second of two": (lambda g: torch.multinomial(WEIGHTS.expand(N, 4), 2, generator=g)[:, 1], SECOND),
}
EVERY = CONTINUOUS | DISCRETE


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(samplers, "CHUNK", 7000)


def test_the_keystream_is_aes_of_a_counter():
    key, counters = bytes(range(32)), b"".join(number.to_bytes(16, "big") for number in range(4))
    stream = Keystream(key)
    words = stream.words(3).tobytes() + stream.words(5).tobytes()
    assert words == Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(counters)


@pytest.mark.parametrize("name", CONTINUOUS)
def test_a_continuous_distribution_is_scipys(name):
    draw, wanted = CONTINUOUS[name]
    assert stats.kstest(drawn(draw).double().numpy(), wanted.cdf).pvalue > UNLIKELY


@pytest.mark.parametrize("name", DISCRETE)
def test_a_discrete_distribution_is_scipys(name):
    draw, wanted = DISCRETE[name]
    values, counts = np.unique(drawn(draw).double().numpy(), return_counts=True)
    assert wanted.pmf(values).min() > 0
    assert np.abs(counts.cumsum() / N - wanted.cdf(values)).max() < stats.kstwobign.isf(UNLIKELY) / N**0.5


def test_every_permutation_is_as_likely():
    orders = drawn(lambda g: [tuple(torch.randperm(3, generator=g).tolist()) for _ in range(900)])
    assert stats.chisquare([orders.count(order) for order in permutations(range(3))]).pvalue > UNLIKELY


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", [*EVERY, "randperm"])
def test_a_draw_follows_from_the_key_and_not_from_the_twister(name, inference):
    draw = EVERY[name][0] if name in EVERY else lambda g: torch.randperm(N, generator=g, dtype=torch.int32)
    with torch.inference_mode(inference):
        ours, stock = drawn(draw), draw(torch.Generator())
        assert torch.equal(ours, drawn(draw, seed=1))
        assert not torch.equal(ours, drawn(draw, KEY.branch("another")))
    assert (ours.shape, ours.dtype, ours.stride()) == (stock.shape, stock.dtype, stock.stride())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_never_reaches_the_upper_end(dtype):
    assert 0.99 < drawn(lambda g: torch.rand(10 * N, generator=g, dtype=dtype)).max() < 1


def test_draws_repeat_only_from_a_restored_state():
    def draw(g):
        state = g.get_state()
        return [torch.rand(9, generator=g), torch.rand(9, generator=g), torch.rand(9, generator=g.set_state(state))]

    first, second, again = drawn(draw)
    assert torch.equal(first, again)
    assert not torch.isin(first, second).any()


def test_a_generator_with_a_seed_of_its_own_is_left_alone_and_noticed():
    with CipherMode(KEY, torch.Generator().manual_seed(0)) as mode:
        torch.nn.functional.scaled_dot_product_attention(*[torch.randn(1, 1, 4, 8)] * 3)
        assert not mode.saw_other_generators
        own = torch.rand(9, generator=torch.Generator().manual_seed(7))
    assert mode.saw_other_generators
    assert torch.equal(own, torch.rand(9, generator=torch.Generator().manual_seed(7)))


def test_what_cant_come_from_the_cipher_is_refused():
    with pytest.raises(InputError, match="rrelu"):
        drawn(lambda g: torch.rrelu(full(-1), training=True, generator=g))
    with pytest.raises(InputError, match="another thread"), ThreadPoolExecutor() as pool:
        drawn(lambda g: pool.submit(torch.rand, 9, generator=g).result())
