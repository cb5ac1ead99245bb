"""`bench check` passes every built-in plugin, and catches each planted fault."""

import random

import planted
import pytest
import torch
from planted import attack, failed

import bench

ENTROPY = random.SystemRandom()
REGISTRY = bench.Registry()
BUILT_IN = [
    plugin.name for plugins_of_kind in (REGISTRY.defenses, REGISTRY.attacks) for plugin in plugins_of_kind.every()
]


def defense(protect):
    def run(victim, context):
        name = next(name for name in victim.anatomy.layer_weights([0]) if len(victim.anatomy.shapes[name]) == 2)
        return protect(victim, context, name)

    return planted.defense(run)


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_passes(name):
    assert failed(name) == {}


def test_a_secured_head_that_is_tied_to_public_embeddings_is_caught():
    found = failed(defense(lambda victim, *_: bench.Deployment(secured=victim.anatomy.head_weights)))
    assert "lm_head.weight is tied to" in found["deploys"]


@pytest.mark.parametrize(
    "disguise",
    [
        lambda weight: weight.bfloat16(),
        lambda weight: -3 * weight.T + 1,
        lambda weight: torch.cat([torch.ones(5), weight.flatten()]),
        lambda weight: (127 * weight / weight.abs().amax(1, keepdim=True)).round().to(torch.int8),
        lambda weight: torch.cat([weight, torch.ones(len(weight), 1)], 1),
        lambda weight: torch.stack([weight, weight]).half(),
        lambda weight: weight.chunk(2)[1],
    ],
)
def test_a_secured_weight_in_a_released_tensor_is_caught(disguise):
    def protect(victim, _, name):
        return bench.Deployment(secured=[name], released={"hint": disguise(victim.weights[name])})

    assert "the released tensor hint" in failed(defense(protect))["leaks nothing"]


def test_a_masked_weight_that_is_released_whole_is_caught_but_a_permuted_one_is_left_to_the_attacks():
    def protect(victim, context, name, permute):
        weight = victim.weights[name]
        order = torch.randperm(len(weight), generator=context.generator) if permute else slice(None)
        return bench.Deployment(
            **({"secured": [name]} if permute else {"masks": {name: weight > 0.2}}), released={name: weight[order]}
        )

    assert list(failed(defense(lambda *given: protect(*given, False)))) == ["leaks nothing"]
    assert failed(defense(lambda *given: protect(*given, True))) == {}


def test_a_secret_that_is_a_weight_left_public_is_caught():
    class ParameterStore(torch.nn.Identity):
        pass

    def protect(victim, _, name):
        replacement = bench.Replacement(ParameterStore, secret={"w": victim.weights[name]})
        return bench.Deployment(replaced={bench.find_mlp(victim.anatomy, 0).module: replacement})

    assert "the public weight" in failed(defense(protect))["leaks nothing"]


def test_a_defense_that_changes_the_victim_is_caught():
    def protect(_, context, name):
        context._network.net.get_parameter(name).zero_()
        return bench.Deployment(secured=[name])

    assert list(failed(defense(protect))) == ["leaves the victim alone"]


def test_a_defense_or_its_noise_that_doesnt_repeat_is_caught():
    class Unseeded(bench.Transform):
        def __call__(self, logits, generator):
            return logits + random.random()

    for protect in (
        lambda victim, *_: bench.Deployment(secured=ENTROPY.sample(victim.anatomy.layer_weights(range(4)), 9)),
        lambda _, __, name: bench.Deployment(secured=[name], transform=Unseeded()),
    ):
        assert list(failed(defense(protect))) == ["is repeatable"]


def test_a_transform_that_mixes_the_positions_of_a_pass_is_caught():
    class Mixing(bench.Transform):
        def batched(self, logits, positions):
            return logits / logits.std()

    found = failed(defense(lambda _, __, name: bench.Deployment(secured=[name], transform=Mixing())))
    assert "depends on what else is in the pass" in found["serves a model"]


def test_a_defense_that_fits_no_model_doesnt_pass():
    assert "nothing was checked" in failed("layers:layers=99")["deploys"]


@pytest.mark.parametrize(
    "idle",
    [
        "ft-closed:lr=0",
        attack(lambda target: target.replica()),
        attack(lambda target: target.replica(), needs=frozenset({bench.Need.RELEASE})),
        attack(lambda target: {name: torch.zeros(target.anatomy.shapes[name]) for name in target.secured}),
    ],
)
def test_an_attack_that_learns_nothing_is_caught(idle):
    assert list(failed(idle)) == ["learns from the target"]


def test_an_attack_that_returns_nothing_or_doesnt_repeat_is_caught():
    assert list(failed(attack(lambda target: None))) == ["runs"]
    noisy = attack(
        lambda target: {name: torch.full(target.anatomy.shapes[name], random.random()) for name in target.secured}
    )
    assert "is repeatable" in failed(noisy)


def test_the_command_names_a_plugin_that_fails_to_import_and_checks_the_others(command, tmp_path, monkeypatch):
    (info := tmp_path / "bad-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: bad\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[bench.defenses]\nbad = absent_module:Bad\n")
    monkeypatch.syspath_prepend(tmp_path)
    status, out, _ = command("check", "bad")
    assert (status, "'bad' (absent_module:Bad) fails to import" in out) == (1, True)
    assert command("check", "untrained")[0] == 0
    assert command("check", "solod")[0] == 2
