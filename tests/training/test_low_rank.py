"""A stage with a rank, against peft on a whole model."""

from dataclasses import replace

import peft
import pytest
import targets
import torch

import bench
from bench import testing as tiny
from bench.api.replica import parameter_store_of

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
