"""`bench check` passes sound defenses with keys, and fails those whose keys are guessable or hide nothing."""

import pytest
import torch
from keyed_defenses import Masked, matrices
from planted import defense, failed

import bench
from bench.workflows.check import defenses


@pytest.fixture(autouse=True)
def _few_layers(monkeypatch):
    monkeypatch.setattr(defenses, "MODELS", {"llama": 3, "gpt2": 3})


@pytest.mark.parametrize("source", ["context", "global", "numpy", "python", "weights"])
def test_a_sound_mask_passes(source):
    assert failed(Masked(source=source)) == {}


def test_a_sound_release_passes():
    assert failed(Masked(served=False)) == {}


def test_seeds_that_make_no_key_are_no_fault():
    def protect(victim, context):
        names = matrices(victim.anatomy)
        loss = context.loss(context.samples(2), redrawn=names, seed=0)
        probe = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))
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
    ],
)
def test_keys_that_can_be_guessed_are_caught(source, served, message):
    found = failed(Masked(source=source, served=served))
    assert list(found) == ["keeps its keys secret"]
    assert message in found["keeps its keys secret"]


def test_noise_from_a_seed_of_its_own_is_caught():
    class Reseeding(bench.Transform):
        def __call__(self, logits, generator):
            return logits + torch.rand(logits.shape, generator=torch.Generator().manual_seed(generator.initial_seed()))

    found = failed(defense(lambda victim, _: bench.Deployment(matrices(victim.anatomy), transform=Reseeding())))
    assert list(found) == ["keeps its keys secret"]
