"""The attacks on disguised matrices, against the victim's own weights."""

from contextlib import suppress

import pytest
import targets
import torch
from offloading import UNDONE_BY, pair, serve, target

import bench
from bench.api.enclave import disguised
from bench.records.tracks import BASE
from bench.runner.games.attempt import check_needs

WIDE = {"llama": {"hidden_size": 128, "intermediate_size": 256}, "gpt2": {"n_embd": 128}}
PAIRS = [*((d, a) for d, a in UNDONE_BY.items() if d != "teeslice"), ("groupcover:permutes=outputs", "group-unmix")]


def change_left(replica, net, base, names):
    """The share of the tuning's squared change that the replica lacks."""
    errors = (
        sum((ours[n] - net.get_parameter(n)).square().sum() for n in names)
        for ours in (replica.weights, base.state_dict())
    )
    return (next(errors) / next(errors)).item()


@pytest.mark.parametrize("family", WIDE)
@pytest.mark.parametrize(("defense", "attack"), PAIRS)
def test_each_disguise_gives_up_most_of_the_tuning_with_no_query(defense, attack, family):
    net, base = pair(family, layers=2, **WIDE[family])
    seen = target(serve(defense, net, base), base)
    replica = targets.plugin(attack).run(seen)
    assert change_left(replica, net, base, [name for name in seen.offloaded if name in seen.secured]) < 0.25
    assert seen.meter.query_tokens == 0
    assert seen.meter.flops > 0


def test_group_unmix_tells_apart_columns_that_differ_only_in_length():
    net, base = pair(layers=2, **WIDE["llama"])
    name = "model.layers.1.mlp.down_proj.weight"
    for model in (net, base):
        matrix = model.get_parameter(name)
        matrix[:, :6] += base.get_parameter(name)[:, 9:10] * torch.arange(2.0, 8) - base.get_parameter(name)[:, :6]
    replica = targets.plugin("group-unmix").run(target(serve("groupcover", net, base), base))
    assert change_left(replica, net, base, [name]) < 0.25


def test_group_unmix_finds_two_swapped_columns_that_its_rows_could_hide():
    draw = torch.Generator().manual_seed(0)
    base = torch.randn(128, 256, generator=draw)
    base[:, 1] = base[:, 0]
    base[0, 0] = base[1, 1] = 30
    tuned = base + 0.15 * torch.randn(base.shape, generator=draw)
    blocks = torch.eye(4) + 0.3 * torch.rand(32, 4, 4, generator=draw)
    blocks[0, :2] = blocks[0, :2].flip(0)  # Each of the first two rows stands mostly in the other's place.
    released = bench.Offloaded(tuned, inputs=[bench.Permute.drawn(256, draw)], outputs=[bench.Mix(blocks)])
    undone = targets.plugin("group-unmix").undo(disguised({"": released})[""], base, bench.Meter(bench.Budget()))
    assert (undone - tuned).norm() < 0.5 * (base - tuned).norm()


@pytest.mark.parametrize("defense", UNDONE_BY)
def test_one_attack_applies_to_each_defense_and_aims_at_it(defense):
    net, base = pair(layers=2)
    seen, applying = target(serve(defense, net, base), base), []
    for name in sorted(set(UNDONE_BY.values())):
        try:
            targets.plugin(name).check_applies(seen)
            applying.append(name)
        except bench.NotApplicable:
            pass
    assert applying == [UNDONE_BY[defense]]
    assert defense in targets.plugin(applying[0]).aims


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("defense", ["soter", "bishield:boundary=clear"])
def test_a_clear_boundary_falls_to_linear_solve_with_no_base(defense, family):
    net, base = pair(family)
    replica = targets.plugin("linear-solve").run(seen := target(serve(defense, net, base), None))
    for name in seen.secured:
        torch.testing.assert_close(replica.weights[name], net.get_parameter(name), atol=1e-4, rtol=0)


def test_with_no_base_tied_embeddings_unlock_coreguard_but_for_one_matrix():
    net, base = pair(layers=4)
    replica = targets.plugin("arrow-match").run(seen := target(serve("coreguard", net, base), None))
    wrong = [name for name in seen.secured if not torch.equal(replica.weights[name], net.get_parameter(name))]
    assert wrong == ["model.layers.1.mlp.down_proj.weight"]
    clear = target(serve("coreguard:boundary=clear", net, base), None)
    assert targets.kl_from(net, targets.plugin("arrow-match").run(clear)) < 1e-6
    with pytest.raises(bench.NotApplicable, match="--base"):
        targets.plugin("arrow-match").check_applies(target(serve("translinkguard", net, base), None))


@pytest.mark.parametrize("defense", ["teeslice", "soter"])
def test_every_standard_attack_of_the_track_ends_well(defense):
    net, base = pair(rank=2, layers=2)
    for attack in map(targets.plugin, BASE.attacks):
        seen = target(serve(defense, net, base), base)
        with suppress(bench.NotApplicable):
            check_needs(attack, seen)
            assert targets.kl_from(net, attack.run(seen)) < 1, attack.name
