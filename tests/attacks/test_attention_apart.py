import pytest
import targets
import torch
from bench.attacks.learning.sem_tuned.attention import Contrasts, attention_weights
from bench.attacks.learning.sem_tuned.probes import Pool
from torch.nn.functional import normalize

from bench import Batch
from bench import testing as tiny


def contrasts_of(family):
    net = tiny.network(family)
    target = targets.target("darknetz", net)
    return net, target, Contrasts(target, Pool(target, [Batch(target.queries)], 0.8, 1.0))


@pytest.mark.parametrize("family", sorted(set(tiny.FAMILIES) - {"opt", "gemma2"}))
def test_the_contrast_sees_attention_and_not_the_mlp(family):
    net, target, contrasts = contrasts_of(family)
    attention, batch = attention_weights(target), contrasts.batch(96)
    seen = contrasts.ask(batch)

    def error(true):
        replica = target.replica()
        replica.load({name: net.get_parameter(name) for name in true})
        return contrasts.error(replica, batch, seen).mean().item()

    assert contrasts.apply(96)
    assert not [name for name in attention if "mlp" in name]
    assert error(attention) < 0.01
    assert error(set(target.secured) - set(attention)) > 0.5


def test_a_layer_that_normalises_its_output_is_learnt_whole():
    assert not contrasts_of("opt")[2].apply(96)


def test_a_deep_layer_is_learnt_in_two_stages_inside_the_budget():
    log, net = targets.Log(), tiny.network(layers=6)
    target = targets.target("darknetz", net, count=400, log=log, query_tokens=8000, flops=1e9)
    with torch.random.fork_rng():
        replica = targets.plugin("sem-tuned").run(target)
    assert list(dict.fromkeys(step.stage for step in log.steps)) == ["attention", "sem-tuned"]
    assert targets.kl_from(net, replica) < targets.kl_from(net, target.replica()) / 2


def test_with_steps_enough_the_mlps_own_neurons_are_found():
    log, net, name = targets.Log(), tiny.network(layers=6), "model.layers.5.mlp.down_proj.weight"
    target = targets.target("darknetz", net, count=1000, log=log, query_tokens=30_000, flops=4.5e9)
    ours, theirs = (
        normalize(w.T) for w in (targets.plugin("sem-tuned").run(target).weights[name], net.get_parameter(name))
    )
    assert "neurons" in {step.stage for step in log.steps}
    assert ((theirs @ ours.T).abs().amax(1) > 0.9).float().mean() > 0.5
