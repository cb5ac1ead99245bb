"""TaylorMLP and its inversion, against autograd, transformers' own modules and the victim's weights."""

import math
from functools import partial

import pytest
import torch
import transformers as tf
from bench.attacks.algebraic.taylor_invert import TaylorInvert
from bench.defenses.obfuscation.taylormlp.defense import TaylorMLP
from transformers.activations import ACT2FN

import bench
from bench import testing as tiny
from bench.models.activations import BY_CLASS
from bench.models.codec import Codec
from bench.models.forward import examine
from bench.serving.served import ServedModel
from bench.training.target import Queries, ServedTarget

SPELLINGS = [
    *["silu", "swish", "gelu", "gelu_python", "quick_gelu"],
    *["gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"],
]
IDS = torch.randint(3, tiny.VOCAB, (8, 24), generator=torch.Generator().manual_seed(0))
CODEC = Codec(tiny.tokenizer())
SHAPE = {**tiny.GROUPED, "vocab_size": tiny.VOCAB, "num_hidden_layers": 2, "pad_token_id": 0, "eos_token_id": 2}


class Text:
    def prose(self, tokens):
        return [bench.Query(tuple(row)) for row in IDS[:4].tolist()]

    def samples(self, count):
        return [bench.Query(tuple(row), 5) for row in IDS[4:].tolist()]


def network(family, **options):
    """Small enough inputs to the activation for the series to converge."""
    if family == "phi3":
        torch.manual_seed(0)
        return tf.Phi3ForCausalLM(tf.Phi3Config(**SHAPE, initializer_range=0.05)).eval().requires_grad_(False)
    net = tiny.network(family, layers=2, **options)
    for name, weight in net.named_parameters():
        if ".mlp." in name and weight.ndim == 2:
            weight /= 3
    return net


def serve(net, **params):
    victim = examine(net)
    context = bench.Context(
        victim, Text(), torch.Generator().manual_seed(0), lambda key, compute: compute(), lambda *_: None
    )
    return ServedModel(victim, CODEC, TaylorMLP(**params).protect(bench.Victim(victim, CODEC), context), 0)


def invert(served):
    meter = bench.Meter(bench.Budget())
    replica = TaylorInvert().run(ServedTarget(served, Queries([], []), meter, 0, None))
    assert meter.query_tokens == 0
    return replica.weights


def distance(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_coefficients_match_autograd_to_order_8(spelling):
    module = ACT2FN[spelling]
    activation = BY_CLASS[type(module).__name__]
    x = torch.linspace(-7, 7, 57, dtype=torch.float64, requires_grad=True)
    derivative = module(x)
    torch.testing.assert_close(bench.activate(activation, x), derivative)
    for order, found in enumerate(bench.taylor_coefficients(activation, x.detach(), 8)):
        torch.testing.assert_close(found * math.factorial(order), derivative, rtol=1e-7, atol=1e-7)
        if order < 8:
            (derivative,) = torch.autograd.grad(derivative.sum(), x, create_graph=True)


@pytest.mark.parametrize("family", ["llama", "phi", "gpt2", "gpt_neox", "gemma2", "phi3"])
def test_the_series_converges_to_the_victim_and_inverts_to_its_weights(family):
    net = network(family)
    expected = net(IDS).logits
    served = {order: serve(net, order=order) for order in (0, 2, 8, 16)}
    errors = [distance(each.predictor.net(IDS).logits, expected) for each in served.values()]
    assert errors[0] > 5 * errors[1] > 25 * errors[2]
    assert errors[3] < 1e-5
    found = invert(served[8])
    assert max(distance(found[name], weight) for name, weight in net.named_parameters()) < 1e-5


def test_the_narrowest_units_are_expanded_at_their_midpoints_and_their_weights_are_gone():
    net = network("gpt2")
    mlp, seen = net.transformer.h[1].mlp, []
    with mlp.c_fc.register_forward_hook(lambda _, given, __: seen.append(given[0].flatten(0, 1) @ mlp.c_fc.weight)):
        net(IDS)
    low, high = seen[0].aminmax(dim=0)
    served = serve(net, columns=20)
    public = served.deployment.replaced["transformer.h.1.mlp"].public
    units = public["units"]
    assert set(units.tolist()) == set((high - low).topk(20, largest=False).indices.tolist())
    torch.testing.assert_close(public["z0"], (low + high)[units] / 2)
    assert served.secured_parameters == 2 * 20 * (32 + 1)
    assert served.secured["transformer.h.1.mlp.c_proj.weight"][units].all()
    assert served.secured["transformer.h.1.mlp.c_fc.bias"][units].all()
    secrets = torch.cat([mlp.c_proj.weight[units].flatten(), mlp.c_fc.bias[units]])
    held = served.predictor.net.transformer.h[1].mlp.state_dict().values()
    storages = [torch.empty(0).set_(tensor.untyped_storage()) for tensor in held if tensor.is_floating_point()]
    assert torch.isin(secrets, torch.cat(storages)).sum() <= 2  # Two float32 values can be equal by chance.


@pytest.mark.parametrize(("width", "expected"), [(256, 64), (64, 32), (16, 16)])
def test_a_quarter_of_the_units_are_protected_and_at_least_the_hidden_size(width, expected):
    assert serve(network("llama", intermediate_size=width)).secured_parameters == 2 * 32 * expected


def test_high_orders_are_dropped_only_far_from_the_midpoint():
    net = network("llama", mlp_bias=True)
    original, x = net.model.layers[0].mlp, 6 * torch.randn(40, 32, generator=torch.Generator().manual_seed(1))
    for drop in (True, False):
        module = serve(net, columns=64, drop=drop).predictor.net.model.layers[0].mlp
        z0 = module.z0[module.units.argsort()]
        offset = (x @ original.gate_proj.weight.T - z0).double()
        orders = torch.arange(9)[:, None, None]
        terms = bench.taylor_coefficients("silu", z0 + original.gate_proj.bias, 8)[:, None] * offset**orders
        assert 0.1 < (offset.abs() > 2.5).double().mean() < 0.9
        series = terms.masked_fill((orders > 4) & (offset.abs() > 2.5) & drop, 0).sum(0).float()
        assert distance(module(x), original.down_proj(series * original.up_proj(x))) < 1e-5


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_bfloat16_victim_is_served_as_precisely_as_it_runs(family, dtype):
    net = network(family).bfloat16()
    served, rounded = serve(net, dtype=dtype), net(IDS).logits
    logits = served.predictor.net(IDS).logits
    exact = network(family).bfloat16().float()(IDS).logits
    assert logits.dtype == torch.bfloat16
    assert {new.public["theta"].dtype for new in served.deployment.replaced.values()} == {getattr(torch, dtype)}
    assert distance(logits, exact) < 1.5 * distance(rounded, exact)


def test_other_mlps_are_not_applicable():
    with pytest.raises(bench.NotApplicable, match="no module"):
        serve(tiny.network("opt", activation_function="gelu"))
    with pytest.raises(bench.NotApplicable, match="ReLU"):
        serve(network("llama", hidden_act="relu"))
    scaled = network("llama")
    scaled.model.layers[1].mlp.down_proj.register_forward_hook(lambda _, __, output: 1.1 * output)
    with pytest.raises(bench.NotApplicable, match=r"layers\.1\.mlp computes more"):
        serve(scaled)
    with pytest.raises(bench.InputError, match="64 units"):
        serve(network("llama"), columns=65)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_new"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 5e-2)])
@pytest.mark.parametrize("order", [2, 8])
def test_inversion_finds_biases_on_both_flat_sides(activation, dtype, tolerance, order):
    net = network("gpt_neox", hidden_act=activation)
    mlp = net.gpt_neox.layers[0].mlp
    mlp.dense_h_to_4h.bias.copy_(torch.linspace(-6, 9, 64))
    found = invert(serve(net, order=order, dtype=dtype, columns=48))
    assert (found["gpt_neox.layers.0.mlp.dense_h_to_4h.bias"] - mlp.dense_h_to_4h.bias).abs().max() < 5 * tolerance
    assert distance(found["gpt_neox.layers.0.mlp.dense_4h_to_h.weight"], mlp.dense_4h_to_h.weight) < tolerance
    # In the tails an error in b is made up for by one in W, so the function is closer than the weights.
    assert distance(torch.func.functional_call(net, dict(found), IDS).logits, net(IDS).logits) < tolerance / 10


@pytest.mark.parametrize("columns", [32, 64])
def test_units_whose_coefficients_underflow_leave_the_copy_right(columns):
    net = network("gpt_neox")
    net.gpt_neox.layers[0].mlp.dense_h_to_4h.bias[:40] = torch.linspace(-60, -11, 40)
    copy = network("gpt_neox")
    copy.load_state_dict(invert(serve(net, columns=columns, dtype="bfloat16")))
    assert distance(copy(IDS).logits, net(IDS).logits) < 1e-3


def test_the_open_units_decide_between_the_two_roots_of_order_1():
    net = network("gpt_neox", hidden_act="silu")
    bias = net.gpt_neox.layers[0].mlp.dense_h_to_4h.bias
    # SiLU'/SiLU takes each value between 0 and 1 once below -1.28 and once above 1.28.
    for centre in (-3, 3):
        bias.copy_(centre + torch.linspace(-1, 1, 64))
        assert distance(invert(serve(net, order=1))["gpt_neox.layers.0.mlp.dense_h_to_4h.bias"], bias) < 1e-4


def test_order_0_falls_without_biases_and_resists_with_them():
    for family, name, falls in [
        ("llama", "model.layers.0.mlp.down_proj", True),
        ("phi", "model.layers.0.mlp.fc2", False),
    ]:
        net = network(family)
        error = distance(invert(serve(net, order=0))[f"{name}.weight"], net.get_submodule(name).weight)
        assert error < 1e-6 if falls else 0.05 < error < 2


def test_another_release_is_not_applicable():
    victim = examine(network("llama"))
    with pytest.raises(bench.NotApplicable, match="no Taylor coefficients"):
        invert(ServedModel(victim, CODEC, bench.Deployment(released={"emulator": torch.ones(2)}), 0))


def test_a_sweep_calibrates_once_and_prints_each_price(tmp_path, capsys):
    from bench.report import formats
    from bench.report.terminal.run import print_prices

    class Calibrations(bench.Observer):
        count = 0

        def progressed(self, activity, done, total):
            self.count += activity.startswith("Calibrating") and done == total > 1

    network("phi").save_pretrained(tmp_path / "model")
    CODEC.tokenizer.save_pretrained(tmp_path / "model")
    seen = Calibrations()
    settings = {"profile": "offline", "limit": 4, "tasks": "nightly_continuation", "fidelity_tokens": 256}
    run = partial(bench.run, model=tmp_path / "model", out=tmp_path / "out", query_tokens=2000, **settings)
    records = run([f"taylormlp:order={n},tokens=2048" for n in (0, 8)] + ["none"], "taylor-invert", observers=[seen])
    assert [record.status for record in records] == ["ok", "ok", "not_applicable"]
    assert seen.count == 1
    assert records[1].metrics["perplexity"] == pytest.approx(records[1].metrics["victim_perplexity"], rel=1e-5)
    assert records[0].price["kl"] > 100 * abs(records[1].price["kl"])

    plain = run("none", "untrained")
    print_prices(plain, formats.console())
    assert capsys.readouterr().out == ""
    print_prices([*records, *plain], formats.console())
    rows = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines() if line.strip()}
    price, score = records[0].price, records[0].scores["nightly_continuation"]
    shown = [f"{score.deployed:.1%}", f"{price['perplexity']:.4g}", f"{price['kl']:.4g}", f"{price['rouge1']:.2f}"]
    assert rows["taylormlp:order=0,tokens=2048"] == [*shown, f"{price['latency_ratio']:.2f}x"]
    assert rows["victim"][:2] == [f"{score.victim:.1%}", f"{price['victim_perplexity']:.4g}"]
    assert "none" not in rows
