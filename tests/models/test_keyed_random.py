"""The keyed generator: it is Philox, its two implementations agree, and no split of a draw changes it."""

from dataclasses import replace

import pytest
import torch
from scipy import stats

from bench.models import device_policy, keyed_random

KEY = 2**127 + 12345
STREAMS = torch.tensor([[0, 0, 0], [-1, -1, -1], [2**63 - 1, -(2**63), 7], [0, 0, 1]])


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    def switch():
        monkeypatch.setattr(keyed_random, "policy_for", lambda _: replace(device_policy.CPU, accelerator=True))
        monkeypatch.setattr(keyed_random, "DEVICE_CHUNK", 256)

    return switch


def test_the_rounds_give_random123s_known_answer_for_a_zero_key_and_counter():
    keys = torch.tensor([[keyed_random._signed(n * step) for step in keyed_random.KEY_STEPS] for n in range(10)])
    words = keyed_random.philox(keys, STREAMS[:1], torch.tensor([0]))
    expected = [0x16554D9ECA36314C, 0xDB20FE9D672D0FDC, 0xD7E772CEE186176B, 0x7E68B68AEC7BA23B]
    assert [int(word) % 2**64 for word in words] == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torchs_rounds_give_numpys_bits(as_on_a_gpu, dtype):
    def draw():
        rows = keyed_random.uniform(KEY, STREAMS, 101, start=2**40)
        return rows, keyed_random.uniform_tensor(3, (31, 37), 0.1, "cpu", dtype)

    by_numpy = draw()
    as_on_a_gpu()
    assert all(map(torch.equal, draw(), by_numpy))


def test_a_compiled_kernel_that_gives_other_bits_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", lambda function, **_: lambda *given: 1 - function(*given))
    given = torch.arange(20).view(10, 2), STREAMS, torch.arange(5)
    assert torch.equal(keyed_random._Kernel().fused(*given), keyed_random._values(*given))
    assert "gives other numbers" in caplog.text


def test_a_row_depends_on_its_key_and_stream_alone():
    whole = keyed_random.uniform(KEY, STREAMS, 40)
    assert torch.equal(keyed_random.uniform(KEY, STREAMS[2:3], 11, start=16), whole[2:3, 16:27])
    assert len(torch.cat([whole, keyed_random.uniform(KEY - 2**127, STREAMS, 40)]).unique()) == 2 * whole.numel()


def test_tensors_have_their_distributions():
    uniform = keyed_random.uniform_tensor(0, (400, 500), 0.25, "cpu").flatten()
    normal = keyed_random.normal_tensor(1, (400, 500), 0.02, "cpu").flatten()
    assert stats.kstest(uniform, stats.uniform(-0.25, 0.5).cdf).pvalue > 1e-6
    assert stats.kstest(normal, stats.norm(0, 0.02).cdf).pvalue > 1e-6
