"""Autocast is used only for a victim whose output it leaves nearly unchanged."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from bench.runner import model_setup


@pytest.fixture(autouse=True)
def native_bfloat16(monkeypatch):
    monkeypatch.setattr(model_setup, "has_native_bfloat16", lambda device: True)


@pytest.fixture(scope="module")
def with_large_logits(world, tmp_path_factory):
    """The victim with one vector added to each row of its head. That changes no probability, but bfloat16 rounds it."""
    folder = shutil.copytree(world.model, tmp_path_factory.mktemp("large-logits") / "victim")
    net = AutoModelForCausalLM.from_pretrained(folder)
    net.config.tie_word_embeddings = False
    net.lm_head.weight = torch.nn.Parameter(net.lm_head.weight.detach() + 100)
    net.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_an_ordinary_victim_trains_under_autocast(world, tmp_path, dtype):
    (record,) = world.run("layers:layers=1", "ft-closed:batch=2", tmp_path, autocast=True, dtype=dtype)
    assert (record.status, record.provenance.autocast) == ("ok", True)


def test_a_victim_that_autocast_ruins_is_attacked_as_in_float32(world, with_large_logits, tmp_path):
    plain, allowed = (
        world.run("layers:layers=1", "ft-closed:batch=2", tmp_path / str(on), model=with_large_logits, autocast=on)[0]
        for on in (False, True)
    )
    assert (allowed.status, allowed.provenance.autocast) == ("ok", False)
    assert [point.loss for point in allowed.curve] == [point.loss for point in plain.curve]
