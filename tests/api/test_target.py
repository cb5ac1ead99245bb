"""What an attack can see, ask and spend."""

import dataclasses
from collections.abc import Mapping

import pytest
import scipy.stats
import targets
import torch
import transformers
from offloading import OTHERS
from torch.utils.flop_counter import FlopCounterMode

import bench
from bench import EMBED, Batch, Deployment, Part, Query
from bench import testing as tiny
from bench.api.replica import parameter_store_of

BATCH = Batch(tiny.queries(6, seed=5))


def shown(value):
    """Everything that can be reached through public members, as plain values."""
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if isinstance(value, transformers.PreTrainedConfig):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {key: shown(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [shown(item) for item in value]
    if isinstance(value, bench.Target | bench.Replica | bench.Anatomy | bench.Meter) or dataclasses.is_dataclass(value):
        members = {name: getattr(value, name) for name in dir(value) if not name.startswith("_")}
        return {name: shown(member) for name, member in members.items() if not callable(member)}
    assert not isinstance(value, torch.nn.Module)
    return value.tokenizer.get_vocab() if hasattr(value, "tokenizer") else repr(value)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("defense", OTHERS)
def test_what_is_shown_without_a_query_ignores_the_secured_weights(defense, family):
    deployment = targets.serve(defense, tiny.network(family)).deployment
    first, second = tiny.network(family), tiny.network(family)
    for name, mask in {**dict.fromkeys(deployment.secured, 1.0), **deployment.masks}.items():
        second.get_parameter(name).add_(torch.randn_like(second.get_parameter(name)) * mask)
    one, other = (targets.target(lambda victim: deployment, net) for net in (first, second))
    assert shown([one, one.replica(), one.replica("model")]) == shown([other, other.replica(), other.replica("model")])
    if deployment.secured:
        assert not torch.equal(one.logits(BATCH).read(), other.logits(BATCH).read())


def test_that_comparison_notices_a_public_weight():
    changed = tiny.network()
    changed.model.norm.weight.add_(1)
    assert shown(targets.target("darknetz")) != shown(targets.target("darknetz", changed))


def test_nothing_handed_out_can_change_the_victim():
    net = tiny.network()
    before = targets.logits(net, BATCH)

    def vandal(victim):
        victim.weights["model.norm.weight"].zero_()
        return Deployment(secured=victim.anatomy.layer_weights([0]))

    target = targets.target(vandal, net)
    target.public["model.norm.weight"].zero_()
    target.replica().load({"model.norm.weight": torch.zeros(32)})
    answer = target.observe(BATCH)[0].left
    answer.read().zero_()
    assert answer.read().any()
    assert torch.equal(targets.logits(net, BATCH), before)


def module_weights(*suffixes):
    return lambda victim: Deployment(secured=[n for n in victim.weights if any(s in n for s in suffixes)])


@pytest.mark.parametrize(
    ("defense", "parts"),
    [
        ("none", []),
        ("fully-secured", [Part(EMBED, 3)]),
        ("darknetz", [Part(2, 2)]),
        ("sap-dp", [Part(1, 3)]),
        (module_weights("layers.0.", "layers.2."), [Part(0, 0), Part(2, 2)]),
        (module_weights("layers.1.self_attn"), [Part(1, 1, "model.layers.1.self_attn")]),
        (module_weights("layers.0.mlp.up", "layers.1."), [Part(0, 0, "model.layers.0.mlp.up_proj"), Part(1, 1)]),
    ],
)
def test_parts_are_maximal_and_answer_as_they_do_inside_the_model(defense, parts):
    target = targets.target(defense)
    assert list(target.parts) == parts
    for seen in target.observe(BATCH):
        again = target.query(seen.part, BATCH, seen.entered and seen.entered.read()).read()
        if defense != "sap-dp":
            torch.testing.assert_close(again, seen.left.read(), atol=1e-5, rtol=1e-5)


def test_observed_states_are_the_stock_models_hidden_states():
    net, query = tiny.network(), BATCH.queries[0]
    states = net(torch.tensor([query.ids]), output_hidden_states=True).hidden_states
    (seen,) = targets.target(module_weights("layers.1."), net).observe(Batch([query]))
    torch.testing.assert_close([seen.entered.read(), seen.left.read()], [states[1][0], states[2][0]])


def test_an_attack_cannot_step_inside_a_part():
    with pytest.raises(ValueError, match="whole or not at all"):
        targets.target("sap-dp").query(Part(1, 2), BATCH, torch.zeros(BATCH.tokens, 32))


@pytest.mark.parametrize("name", ["lm_head.weight", "model.embed_tokens.weight"])
def test_a_weight_tied_to_a_public_one_is_not_called_secured(name):
    with pytest.raises(ValueError, match="is tied to"):
        targets.serve(module_weights(name))


def test_a_mistyped_weight_is_refused_rather_than_left_public():
    with pytest.raises(ValueError, match=r"Did you mean 'model\.norm\.weight'"):
        targets.serve(lambda victim: Deployment(secured=["model.norm.weights"]))


def test_a_replica_starts_from_released_weights_only_if_the_deployment_says_so():
    name, emulator = "model.norm.weight", torch.full((32,), 3.0)
    for start, expected in [(True, 3.0), (False, 1.0)]:
        deployment = Deployment(secured=[name], released={name: emulator}, start_from_released=start)
        assert targets.target(lambda victim, d=deployment: d).replica().weights[name].tolist() == [expected] * 32


@pytest.mark.parametrize("scale", [0.5, 2.0])
@pytest.mark.parametrize("kind", ["logits", "observe", "query", "scoring"])
def test_every_kind_of_query_to_sap_dp_carries_laplace_noise(kind, scale):
    net = tiny.network()
    target = targets.target(f"sap-dp:scale={scale}", net)
    clean = targets.logits(net, BATCH)
    (seen,) = target.observe(BATCH)
    noisy = {
        "logits": lambda: target.logits(BATCH).read(),
        "observe": seen.left.read,
        "query": lambda: target.query(seen.part, BATCH, seen.entered.read()).read(),
        "scoring": lambda: targets.serve(f"sap-dp:scale={scale}").predictor.serve(clean, range(BATCH.tokens)),
    }[kind]()
    noise = (noisy - clean).flatten().numpy()
    assert scipy.stats.kstest(noise, scipy.stats.laplace(scale=scale).cdf).pvalue > 0.001
    assert scipy.stats.kstest(noise, scipy.stats.norm(scale=scale * 2**0.5).cdf).pvalue < 1e-9


def test_generated_text_follows_the_noisy_logits():
    net, prompt = tiny.network(), BATCH.queries[0]
    replies = targets.target("sap-dp", net).generate([prompt] * 300, 1)
    clean = targets.logits(net, Batch([prompt]))[-1]
    torch.manual_seed(0)
    expected = (clean + torch.distributions.Laplace(0, 0.5).sample((20000, tiny.VOCAB))).argmax(-1)
    share = (clean[expected] >= clean.topk(10).values[-1]).float().mean().item()
    hits = sum(reply.ids[-1] in clean.topk(10).indices for reply in replies)
    assert share < 0.8
    assert scipy.stats.binomtest(hits, 300, share).pvalue > 0.001


def test_rereading_is_free_and_gives_the_same_noise_but_asking_again_does_not():
    target = targets.target("sap-dp")
    first, second = target.logits(BATCH), target.logits(BATCH)
    spent, whole = (target.meter.flops, target.meter.query_tokens), first.read()
    assert (whole - second.read()).abs().mean() > 0.5
    torch.testing.assert_close(torch.cat(list(first.chunks(7))), whole)
    assert (target.meter.flops, target.meter.query_tokens) == spent == (spent[0], 2 * BATCH.tokens)


ASKS = {
    "logits": lambda target: target.logits(BATCH),
    "observe": lambda target: target.observe(BATCH),
    "query": lambda target: target.query(target.parts[0], BATCH, torch.zeros(BATCH.tokens, 32)),
    "generate": lambda target: target.generate(BATCH.queries[:1], 8),
}


def repeat(action):
    for _ in range(1000):
        action()


@pytest.mark.parametrize("kind", ASKS)
@pytest.mark.parametrize("caps", [{"query_tokens": 300}, {"flops": 2e7}])
def test_no_query_passes_the_budget(kind, caps):
    target = targets.target("darknetz", **caps)
    with pytest.raises(bench.BudgetSpent):
        repeat(lambda: ASKS[kind](target))
    ((cap, value),) = caps.items()
    assert value / 2 < getattr(target.meter, cap) <= value


def test_no_pass_of_the_replica_passes_the_budget():
    target = targets.target("darknetz", flops=5e7)
    replica = target.replica()
    replica.weights["model.norm.weight"].requires_grad_()
    loss = replica.logits(BATCH).sum()
    for action in (lambda: loss.backward(retain_graph=True), lambda: replica.logits(BATCH)):
        with pytest.raises(bench.BudgetSpent):
            repeat(action)
    assert target.meter.flops <= 5e7
    with pytest.raises(ValueError, match="negative"):
        target.meter.charge(-1)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("trained", [[], [0], [2], "all"])
def test_the_meter_agrees_with_torchs_flop_counter(family, trained):
    # With one-token queries, causal attention costs as much as full attention, and next to nothing.
    net, batch = tiny.network(family), Batch(Query((token,)) for token in range(3, 23))
    target = targets.target("none", net)
    replica = target.replica()
    names = list(replica.weights) if trained == "all" else target.anatomy.layer_weights(trained)
    for name in names:
        replica.weights[name].requires_grad_()
        net.get_parameter(name).requires_grad_()
    with FlopCounterMode(display=False) as counter:
        theirs = net(batch.ids[:, None]).logits.sum()
        if names:
            theirs.backward()
    ours = replica.logits(batch).sum()
    if names:
        ours.backward()
    # In the lowest trained layer, torch may skip the input gradients of the first matrices.
    assert target.meter.flops == pytest.approx(counter.get_total_flops(), rel=0.1 if names else 0.02)


@pytest.mark.parametrize("family", ["llama", "phi", "gpt_neox", "gpt2"])
def test_a_replica_of_a_16_bit_victim_widens_only_what_it_changes_and_computes_as_a_float32_one(family):
    net, batch = tiny.network(family).bfloat16(), bench.Batch(tiny.queries(4))
    found = []
    for victim in (net, tiny.network(family).bfloat16().float()):
        target = targets.target("layers:layers=0", victim)
        replica = target.replica()
        replica.load({name: net.get_parameter(name).flip(0) for name in target.secured})
        trained = replica.weights[target.secured[-2]].requires_grad_()
        logits = replica.logits(batch)
        found.append((logits, *torch.autograd.grad(logits.square().mean(), trained)))
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)

    target = targets.target("layers:layers=0", net)
    replica, name = target.replica(), bench.find_projection(target.anatomy, 2, "down").weight
    assert (parameter_store_of(replica).parameters[name].data_ptr() == net.get_parameter(name).data_ptr()) == (
        family != "gpt2"
    )
    before = net.get_parameter(name).clone()
    assert replica.weights[name].add_(1).dtype == replica.copy_of([name])[name].dtype == torch.float32
    assert torch.equal(net.get_parameter(name), before)
