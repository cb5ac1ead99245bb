"""`bench check` passes sound defenses with keys, and fails those whose keys are guessable or hide nothing."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from keyed_defenses import NUMPYS, Masked, matrices
from planted import defense, failed

import bench
from bench import testing as tiny
from bench.workflows.check import defenses
from bench.workflows.check.rig import KEY, Rig
from bench.workflows.check.secrecy import served_safely


@pytest.fixture(autouse=True)
def _few_layers(monkeypatch):
    monkeypatch.setattr(defenses, "MODELS", {"llama": 3, "gpt2": 3})


@pytest.mark.parametrize("source", ["context", "global", "cloned", "weights"])
def test_a_sound_mask_passes(source):
    assert failed(Masked(source=source)) == {}


def test_a_sound_release_passes():
    assert failed(Masked(served=False)) == {}


def test_seeds_that_make_no_key_are_no_fault():
    def protect(victim, context):
        names = matrices(victim.anatomy)
        loss = context.loss(context.samples(2), redrawn=names, seed=0)
        probe = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))
        np.random.default_rng(0).normal(), np.random.rand(), random.Random(0).random()
        sound = Masked().protect(victim, context)
        for new in sound.replaced.values():
            new.secret["left"].mul_(loss)
        return bench.Deployment(names, replaced=sound.replaced, released={"probe": probe})

    assert failed(defense(protect)) == {}


def test_random_values_and_a_public_rearrangement_pass():
    def protect(victim, context):
        name = matrices(victim.anatomy)[0]
        released = {"decoy": torch.randn(victim.anatomy.shapes[name], generator=context.generator)}
        return bench.Deployment([name], released={**released, "flipped": victim.weights["lm_head.weight"].flip(0)})

    assert failed(defense(protect)) == {}


@pytest.mark.parametrize(
    ("secured", "served", "message"),
    [
        ("none", True, "every original weight stays public"),
        ("none", False, "every original weight stays public"),
        ("most", True, "its original model.layers.0.self_attn.q_proj.weight stays public"),
        ("others", True, "its original model.layers.1.mlp.up_proj.weight stays public"),
        ("most", False, "model.layers.0.self_attn.q_proj.weight disguises only weights that stay public"),
    ],
)
def test_originals_that_stay_public_are_caught(secured, served, message):
    found = failed(Masked(secured=secured, served=served))
    assert list(found) == ["leaks nothing"]
    assert message in found["leaks nothing"]
    assert secured != "most" or len(found["leaks nothing"].splitlines()) == len(defenses.MODELS)


@pytest.mark.parametrize(
    ("source", "served", "message"),
    [
        ("fixed", True, "manual_seed"),
        ("fixed", False, "manual_seed"),
        ("fixed-global", True, "manual_seed"),
        ("initial-seed", True, "manual_seed"),
        ("drawn-seed", True, "manual_seed"),
        ("fixed-numpy", True, "the same for every key and model"),
        *((source, True, "no cipher") for source in ["unseeded", "numpy", "python", "wide-python", *NUMPYS]),
    ],
)
def test_keys_that_can_be_guessed_are_caught(source, served, message, monkeypatch):
    monkeypatch.setattr(defenses, "MODELS", {"llama": 3})
    found = failed(Masked(source=source, served=served))
    assert list(found) == ["keeps its keys secret"]
    assert message in found["keeps its keys secret"]


@pytest.mark.parametrize("seeded", [True, False])
def test_a_module_that_draws_noise_as_it_runs_is_not_exported(seeded):
    class Noisy(torch.nn.Module):
        def forward(self, x):
            return x + torch.rand(x.shape, generator=torch.Generator().manual_seed(1) if seeded else None)

    replaced = {"model.layers.0.mlp": bench.Replacement(Noisy)}
    noisy = defense(lambda victim, _: bench.Deployment(matrices(victim.anatomy), replaced=replaced))
    with pytest.raises(bench.InputError, match="draws random numbers as it runs"):
        served_safely(partial(Rig(tiny.network()).serve, noisy, KEY))


def test_a_seed_beside_sound_keys_is_caught_where_it_masks_a_weight():
    def protect(victim, context):
        sound, name = Masked().protect(victim, context), victim.anatomy.layer_weights([2])[0]
        noise = torch.randn(victim.anatomy.shapes[name], generator=torch.Generator().manual_seed(0))
        released = {name: victim.weights[name] + noise}
        return bench.Deployment([*sound.secured, name], replaced=sound.replaced, released=released)

    assert "the released tensor model.layers.2" in failed(defense(protect))["keeps its keys secret"]


@pytest.mark.parametrize(
    "draw",
    [
        lambda size, seed: torch.rand(size, generator=torch.Generator().manual_seed(seed)),
        lambda size, seed: torch.tensor(np.random.default_rng([seed, seed]).random(size)).float(),
    ],
)
def test_noise_from_a_seed_of_its_own_is_caught(draw):
    class Reseeding(bench.Transform):
        def __call__(self, logits, generator):
            return logits + draw(logits.shape, generator.initial_seed())

    found = failed(defense(lambda victim, _: bench.Deployment(matrices(victim.anatomy), transform=Reseeding())))
    assert list(found) == ["keeps its keys secret"]
