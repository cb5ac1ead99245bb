"""Autocast is used only for a victim whose output it leaves nearly unchanged."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import bench
from bench import testing as tiny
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
    net.half().save_pretrained(folder)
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


@pytest.mark.parametrize(("defense", "method"), [("darknetz", "full"), ("darknetz", "lora"), ("taylormlp", "full")])
def test_a_float16_victim_that_autocast_ruins_is_fine_tuned_as_in_float32(
    world, with_large_logits, tmp_path, defense, method
):
    def losses(dtype):
        settings = world.settings(model=with_large_logits, autocast=True, dtype=dtype, limit=4)
        params = {"method": method, "lr": 1e-3, "batch": 4, "epochs": 1, "samples": 8}
        record = bench.customize([defense], data=world.queries, params=params, out=tmp_path, **settings)[-1]
        assert record.status == "ok"
        return [point.loss for point in record.curve]

    assert losses("float16") == pytest.approx(losses("float32"), rel=0.01)


def test_qlora_fine_tunes_a_float16_victim_under_autocast(world, tmp_path):
    model = tiny.save(tmp_path / "victim", hidden_size=64, intermediate_size=128)
    settings = world.settings(model=str(model), autocast=True, dtype="float16", limit=4)
    params = {"method": "qlora", "rank": 2, "batch": 4, "samples": 8}
    record = bench.customize(["darknetz"], data=world.queries, params=params, out=tmp_path / "out", **settings)[-1]
    assert (record.status, record.provenance.autocast, record.cost.steps) == ("ok", True, 2)
