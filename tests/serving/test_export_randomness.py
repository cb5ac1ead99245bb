"""What an export shows of its draws gives no other draw away."""

import json

import pytest
import torch
from safetensors.torch import load_file

import bench
from bench import testing as tiny

SETTINGS = {"profile": "offline", "tasks": "nightly_next_word", "limit": 2}
WORDS, MIDDLE, LENGTH = 624, 397, 2000


def twister_relations(draws):
    """How many linear relations over GF(2) tie a draw to those that a Mersenne Twister would have made it from.

    A word follows from those 624, 623 and 227 places before it, and `torch.rand` shows 24 bits of each. Among
    independent draws, those 96 bits obey no relation.
    """
    bits, basis = (draws.double() * 2**24).round().long().tolist(), []
    for first in range(len(bits) - WORDS):
        row = sum(bits[first + offset] << 24 * n for n, offset in enumerate([0, 1, MIDDLE, WORDS]))
        for known in basis:
            row = min(row, row ^ known)
        basis += [row] if row else []
    return 96 - len(basis)


class Uniform(bench.Transform):
    given: bool

    def __call__(self, logits, generator):
        return logits + torch.rand(logits.shape, generator=generator if self.given else None)


class Showing(bench.Defense):
    """Release raw draws, as `shadownet` does in its decoys, and add more of them to the logits."""

    name = "showing"
    given: bool = True

    def protect(self, victim, context):
        draws = torch.rand(LENGTH, generator=context.generator if self.given else None)
        secured = victim.anatomy.layer_weights([0])
        return bench.Deployment(secured, released={"draws": draws}, transform=Uniform(given=self.given))


@pytest.fixture
def export(tmp_path):
    def run(defense, **shape):
        model = tiny.save(tmp_path / "model", layers=1, **shape)
        bench.export(defense, tmp_path / "out", results=tmp_path / "results", model=model, **SETTINGS)
        return tmp_path / "out"

    return run


def noise(folder):
    return bench.load_export(folder, plugins=[__file__]).serve(torch.zeros(2, LENGTH), [0, 1])


def test_torchs_own_draws_give_each_other_away():
    assert twister_relations(torch.rand(LENGTH)) > 0


@pytest.mark.parametrize("given", [True, False])
def test_a_plugins_keys_and_noise_are_no_twisters(export, given):
    folder = export(Showing(given=given))
    served = noise(folder)
    assert twister_relations(load_file(folder / "public/released.safetensors")["draws"]) == 0
    assert twister_relations(served[0]) == 0
    assert not torch.equal(*served)
    assert torch.equal(served, noise(folder))


def test_shadownets_released_decoys_are_no_twisters(export):
    def decoy_as_drawn(public):
        row = public[public.abs().amax(1) <= 8][0]  # Any other row has a weight added, which takes it out of range.
        return (row.double() + 8) / 16

    folder = export("shadownet:reach=8", intermediate_size=LENGTH)
    stock = torch.empty(1, LENGTH).uniform_(-8, 8)
    assert twister_relations(decoy_as_drawn(stock)) > 0
    released = load_file(folder / "public/modules.safetensors")["model.layers.0.mlp.down_proj:matrix"]
    assert twister_relations(decoy_as_drawn(released)) == 0


def test_an_export_of_format_2_serves_the_noise_that_it_did_and_says_to_export_again(export, caplog):
    folder = export(Showing())
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps({**manifest, "format": 2}))
    assert twister_relations(noise(folder)[0]) > 0
    assert "export it again" in caplog.text
