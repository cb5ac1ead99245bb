"""A stage with a rank, against peft on a whole model, and the choice of a rank where whole updates don't fit."""

import math
from dataclasses import replace

import peft
import pytest
import targets
import torch
import transformers

import bench
from bench import testing as tiny
from bench.api.replica import parameter_store_of
from bench.training import reference_card
from bench.training.reference_card import ReferenceCard
from bench.training.target import session_of

RANK = 2


def stage_of(target, replica, weights, rank=RANK):
    return bench.Stage(
        name="adapt",
        batches=bench.Batch.group(target.queries[:12], 4),
        ask=lambda _: None,
        loss=lambda batch, _: replica.logits(batch).square().mean(-1),
        weights=weights,
        optimizer=lambda weights: torch.optim.SGD(weights.values(), 0.5),
        schedule=bench.Schedule("constant"),
        rank=rank,
    )


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_it_merges_what_peft_would_train(family):
    net = tiny.network(family)
    target = targets.target("none", net)
    replica, up = target.replica(), bench.find_projection(target.anatomy, 1, "up")
    stage, drawn = stage_of(target, replica, [up.weight]), []

    def noting(weights):
        drawn.append(weights[f"{up.weight}.A"].detach().clone())
        return stage.optimizer(weights)

    bench.train(target, replica, replace(stage, optimizer=noting))

    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=[up.module], fan_in_fan_out=up.transposed)
    adapted = peft.get_peft_model(tiny.network(family), config).eval()
    adapted.get_base_model().get_submodule(up.module).lora_A["default"].weight.data = drawn[0]
    optimizer = torch.optim.SGD(adapted.parameters(), 0.5)
    for batch in stage.batches:
        targets.logits(adapted, batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    wanted = adapted.merge_and_unload()
    assert (wanted.get_parameter(up.weight) - net.get_parameter(up.weight)).abs().max() > 1e-3
    torch.testing.assert_close(replica.weights[up.weight], wanted.get_parameter(up.weight), atol=1e-5, rtol=0)
    torch.testing.assert_close(replica.logits(batch), targets.logits(wanted, batch), atol=1e-4, rtol=0)


def test_a_milestone_reads_the_update_and_the_budget_pays_for_no_full_gradient():
    name, seen, spent = "model.layers.0.mlp.up_proj.weight", [], {}
    log = targets.Log()
    log.step = lambda _, replica: seen.append(parameter_store_of(replica).read(name).clone())
    for rank in (None, RANK):
        target = targets.target("none", log=log)
        bench.train(target, replica := target.replica(), stage_of(target, replica, [name], rank))
        spent[rank] = target.meter.flops / sum(map(len, target.queries[:12]))
    torch.testing.assert_close(seen[-1], replica.weights[name])
    assert spent[None] - spent[RANK] == pytest.approx(2 * 32 * 64 - 3 * 2 * RANK * (32 + 64))


def card_for(width, mlp_width, layers=32, **card):
    """A reference card that takes a tiny Llama for one of this size."""
    sizes = {"hidden_size": width, "intermediate_size": mlp_width, "num_hidden_layers": layers}
    with torch.device("meta"):
        real = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    return ReferenceCard(shapes={name: weight.shape for name, weight in real.named_parameters()}, **card)


def test_only_what_does_not_fit_80_gb_gets_a_rank_and_public_matrices_get_it_first():
    net = tiny.network(layers=32, tie_word_embeddings=False)
    two, every = (targets.target(defense, net) for defense in ("layers:layers=0-1", "fully-secured"))
    names, seven_b = list(two.anatomy.shapes), card_for(4096, 11008)

    def layers(card, target, trained):
        return sorted({target.anatomy.block(name) for name in card.to_adapt(target, trained)})

    assert layers(seven_b, two, two.secured) == []
    assert layers(seven_b, two, names) == list(range(2, 32))
    assert layers(seven_b, every, names) == list(range(11, 32))
    assert layers(replace(seven_b, memory=math.inf), two, names) == []
    assert layers(card_for(2560, 6912), every, names) == []  # It has 2.7B weights, as Phi-2 has.
    assert layers(card_for(8192, 28672), two, names) == []  # No rank would make this fit.


def test_an_imposed_rank_trains_beside_16_bit_matrices_at_the_pace_of_whole_updates(monkeypatch):
    monkeypatch.setattr(reference_card, "WORKING_BYTES", 0)
    monkeypatch.setattr(reference_card, "WIDTHS_PER_RANK", 8)
    public, secured, moved = "model.layers.0.mlp.up_proj.weight", "model.layers.2.mlp.up_proj.weight", {}
    for memory in (math.inf, 5.5e5):
        net, log = tiny.network().bfloat16(), targets.Log()
        before, target = net.get_parameter(public).clone(), targets.target("darknetz", net, count=4, log=log)
        target._session = replace(session_of(target), reference=ReferenceCard(memory))
        store = parameter_store_of(targets.plugin("ft-all:batch=4,epochs=1,lr=1e-2").run(target))
        moved[memory] = (store.read(public) - before).square().mean().sqrt().item()
        assert torch.equal(net.get_parameter(public), before)
    assert [(step.stage, step.imposed_rank) for step in log.steps] == [("ft-all, at rank 4", 4)]
    assert [store.parameters[name].dtype for name in (public, secured)] == [torch.bfloat16, torch.float32]
    assert moved[5.5e5] == pytest.approx(moved[math.inf], rel=0.2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_trial_leaves_the_replica_as_it_was(dtype):
    target = targets.target("darknetz", tiny.network().to(dtype))
    replica, names = target.replica(), list(target.anatomy.shapes)
    replica.weights["model.layers.1.mlp.up_proj.weight"].mul_(2)
    wanted, status = replica.copy_of(names), dict(replica.status)
    for rank in (None, RANK):
        with replica.trial(names):
            bench.train(target, replica, stage_of(target, replica, names, rank))
            assert not any(map(torch.equal, wanted.values(), replica.copy_of(names).values()))
        torch.testing.assert_close(replica.copy_of(names), wanted, atol=0, rtol=0)
        assert replica.status == status
    with replica.trial(names) as keep:
        replica.load({names[1]: wanted[names[1]] * 2})
        keep()
    assert torch.equal(replica.copy_of(names)[names[1]], wanted[names[1]] * 2)
