"""When a replica's weights are drawn, copied and widened."""

import offloading
import pytest
import targets
import torch

import bench
from bench import testing as tiny
from bench.api.replica import parameter_store_of
from bench.runner.games.copying import copied_model
from bench.training import fresh_replica

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def drawn(monkeypatch):
    """The names of the weights that replicas have drawn."""
    names, real = [], fresh_replica.redraw
    monkeypatch.setattr(fresh_replica, "redraw", lambda *given: names.append(given[1]) or real(*given))
    return names


@pytest.mark.parametrize(("defense", "attack"), [("fully-secured", "base-fill"), ("arrowcloak", "mask-strip")])
def test_nothing_is_drawn_that_is_then_replaced(defense, attack, drawn):
    net, base = offloading.pair()
    target = offloading.target(offloading.serve(defense, net, base), base)
    copied_model(targets.plugin(attack).run(target), target._served)
    assert drawn == []


def test_a_weight_is_drawn_once_when_its_part_first_runs_and_is_the_same_in_any_order(drawn):
    target, batch = targets.target("layers:layers=0-1"), bench.Batch(tiny.queries(2))
    replica, bottom = target.replica(), bench.Part(bench.EMBED, 0)
    for _ in range(2):
        replica.run(bottom, batch)
    assert drawn == target.anatomy.layer_weights([0])
    assert {replica.status[name] for name in target.secured} == {"random"}
    backwards = target.replica().copy_of(target.secured[::-1])
    torch.testing.assert_close(replica.copy_of(target.secured), backwards, atol=0, rtol=0)


@pytest.mark.parametrize("secured", ["layers:layers=0", "darknetz"])
def test_a_loaded_matrix_stays_in_16_bits_until_it_can_be_trained(secured):
    net = tiny.network().bfloat16()
    before, target = net.get_parameter(UP).clone(), targets.target(secured, net)
    replica, value = target.replica(), torch.full(before.shape, 1 + 2**-12)
    replica.load({UP: value})
    held = parameter_store_of(replica).stored(UP)
    assert (held.dtype, held.unique().item()) == (torch.bfloat16, 1)
    assert copied_model(replica, target._served).net.get_parameter(UP).data_ptr() == held.data_ptr()
    assert torch.equal(net.get_parameter(UP), before)

    assert replica.weights[UP].dtype == torch.float32
    replica.load({UP: value})
    assert torch.equal(replica.weights[UP], value)


def test_a_value_beyond_float16_is_kept():
    replica = targets.target("darknetz", tiny.network().half()).replica()
    replica.load({UP: torch.full(replica.anatomy.shapes[UP], -1e6)})
    assert replica.copy_of([UP])[UP].unique().item() == -1e6


def test_only_a_weight_that_starts_from_its_release_is_an_estimate():
    down = UP.replace("up_", "down_")

    def protect(victim):
        return bench.Deployment([UP, down], released={UP: 2 * victim.weights[UP]}, start_from_released=True)

    target = targets.target(protect)
    replica = target.replica()
    assert [replica.status[name] for name in (UP, down, "lm_head.weight")] == ["estimate", "random", "exact"]
    assert torch.equal(replica.weights[UP], target.released[UP])
