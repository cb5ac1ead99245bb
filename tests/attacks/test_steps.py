"""The built-in attacks as steps of a chain: what each says that it knows, and what it makes of an earlier copy."""

import offloading
import pytest
import targets
import torch
from bench.attacks.closed_form import closed_form
from bench.attacks.undoing.matching import best_assignment
from scipy import optimize

import bench
from bench import testing as tiny

MATRIX = "model.layers.1.mlp.down_proj.weight"


def statuses(replica, names):
    return {replica.status[name] for name in names}


def assert_exact_weights_are_the_victims(replica, net):
    for name, status in replica.status.items():
        if status == "exact":
            torch.testing.assert_close(replica.weights[name], net.get_parameter(name), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("defense", "attack", "expected"),
    [
        ("translinkguard", "arrow-match", "exact"),
        ("soter", "linear-solve", "exact"),
        ("taylormlp:tokens=256", "taylor-invert", "exact"),
        ("soter", "arrow-match", "estimate"),
        ("loro", "mask-strip", "estimate"),
        ("loro", "base-fill", "estimate"),
    ],
)
def test_only_the_victims_own_values_are_called_exact(defense, attack, expected):
    net, base = offloading.pair(layers=2)
    target = offloading.target(offloading.serve(defense, net, base), base)
    replica = targets.plugin(attack).run(target)
    assert statuses(replica, target.secured) == {expected}
    assert_exact_weights_are_the_victims(replica, net)


def test_a_match_with_the_wrong_base_is_no_more_than_an_estimate():
    net, base = offloading.pair(layers=2)
    target = offloading.target(offloading.serve("translinkguard", net, base), tiny.network(layers=2, seed=1))
    assert statuses(targets.plugin("arrow-match").run(target), target.secured) == {"estimate"}


class Rounding(bench.Transform):
    def __call__(self, logits, generator):
        return logits.round()


@pytest.mark.parametrize(("transform", "expected"), [(None, "exact"), (Rounding(), "estimate")])
def test_a_solved_head_is_exact_only_if_its_logits_are_served_as_they_are(transform, expected):
    def protect(victim):
        return bench.Deployment(secured=victim.anatomy.head_weights, transform=transform)

    target = targets.target(protect, tiny.network(tie_word_embeddings=False))
    assert statuses(targets.plugin("linear-solve").run(target), target.secured) == {expected}


@pytest.mark.parametrize("later", ["base-fill", "base-distill:epochs=1", "ft-closed:batch=8,lr=3e-3", "sem:lr=3e-3"])
def test_a_later_step_leaves_what_was_solved_and_improves_the_rest(later):
    net, base = offloading.pair(layers=4)

    def target():
        def protect(victim):
            return bench.Deployment(secured=[MATRIX, *victim.anatomy.layer_weights([3])])

        return targets.target(protect, net, count=32, base=offloading.weights(base))

    first = targets.plugin("linear-solve").run(target())
    both = targets.plugin(f"linear-solve+{later}").run(seen := target())
    assert (both.status[MATRIX], statuses(both, set(seen.secured) - {MATRIX})) == ("exact", {"estimate"})
    assert_exact_weights_are_the_victims(both, net)
    assert targets.kl_from(net, both) < targets.kl_from(net, first)


def test_training_goes_on_from_a_stripped_mask():
    net, base = offloading.pair(layers=2)

    def kl(spec):
        target = targets.target("loro:rank=4", net, base=offloading.weights(base))
        return targets.kl_from(net, targets.plugin(spec).run(target))

    train = "ft-closed:batch=4,lr=2e-4,epochs=2"
    assert kl(f"mask-strip+{train}") < min(kl("mask-strip"), kl(f"base-fill+{train}"))


def test_the_closed_form_is_a_table_where_nothing_is_known_and_leaves_the_rest_unknown():
    target = targets.target("layers:layers=0,2", tiny.network(layers=4), count=200)
    replica, layer = closed_form(target), target.anatomy.layer_weights
    assert [statuses(replica, layer([n])) for n in range(4)] == [{"estimate"}, {"exact"}, {"random"}, {"exact"}]


def test_the_closed_form_stops_undoing_at_half_of_the_budget_and_takes_the_rest_from_the_base():
    net, base = offloading.pair(layers=2)

    def target(**caps):
        return targets.target("loro", net, base=offloading.weights(base), **caps)

    whole = targets.plugin("mask-strip").run(ample := target())
    replica = closed_form(short := target(flops=ample.meter.flops))
    assert 0 < short.meter.flops <= ample.meter.flops / 2 == short.meter.budget.flops / 2
    first, *_, last = short.secured
    torch.testing.assert_close(replica.weights[first], whole.weights[first], atol=2e-3, rtol=0)
    assert torch.equal(replica.weights[last], base.get_parameter(last))


@pytest.mark.parametrize(("noise", "most_rows"), [(0.05, 20), (0.3, 200), (10, 200)])
def test_an_assignment_is_the_best_and_sends_only_the_rows_that_clash_to_the_host(noise, most_rows, monkeypatch):
    draw, solve, sent = torch.Generator().manual_seed(0), optimize.linear_sum_assignment, []
    scores = torch.eye(200, 220) + noise * torch.randn(200, 220, generator=draw)
    scores[:5] = 0.01 * torch.rand(5, 220, generator=draw)  # Rows that resemble nothing, as a dead neuron's does.
    monkeypatch.setattr(optimize, "linear_sum_assignment", lambda s, **how: sent.append(len(s)) or solve(s, **how))
    found = best_assignment(bench.Meter(bench.Budget()), scores)
    assert found.tolist() == solve(scores.numpy(), maximize=True)[1].tolist()
    assert max(sent) <= most_rows
