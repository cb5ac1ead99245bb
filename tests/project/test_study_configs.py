"""The papers' studies load, plan, and secure what their papers did."""

from functools import partial

import pytest

import bench
from bench import testing as tiny
from bench.common.files import builtin_configs
from bench.models.anatomy import Anatomy
from bench.runner.cells import build_cells
from bench.runner.model_setup import ModelSetup, data_folder
from bench.runner.settings import read_config, resolve_settings
from bench.runner.specs import create_all
from bench.tasks.registry import NAMES

CELLS = {
    "taylormlp-orders": 5,
    "taylormlp-finetune": 1,
    "taylormlp-distill": 1,
    "solid-placement": 17,
    "solid-placement-pairs": 17,
    "solid-size": 14,
}


def plugins(name, kind, profile):
    config = read_config(name)
    return create_all(getattr(bench.Registry(), kind), config[kind], resolve_settings(config, profile).defaults)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("name", CELLS)
def test_each_plans(name, model, tmp_path):
    config = read_config(name)
    for profile in ("quick", "paper"):
        settings = resolve_settings(config, profile)
        assert set(settings.tasks) <= set(NAMES)
        assert settings.queries in builtin_configs("mixes")
    flags = {"profile": "offline", "model": str(model), "tasks": "nightly_next_word", "queries": "python-text"}
    open_setup = partial(ModelSetup, data=data_folder(None), store=bench.Store(tmp_path))
    assert len(build_cells(config, {**flags, "limit": 2}, bench.Registry(), open_setup)) == CELLS[name]


@pytest.mark.parametrize(("name", "labels", "epochs"), [("finetune", "answers", 10), ("distill", "logits", 1)])
def test_taylormlps_attacks_have_its_table_5(name, labels, epochs):
    (attack,) = plugins(f"taylormlp-{name}", "attacks", "paper")
    expected = {"lr": 1e-5, "schedule": "linear", "warmup": 0, "batch": 128, "epochs": epochs, "labels": labels}
    assert attack.params.items() >= expected.items()


@pytest.mark.parametrize("count", [30, 32])
def test_placements_cover_the_model(count):
    net = tiny.network(layers=count)
    victim = type("Victim", (), {"anatomy": Anatomy(net)})
    for name, width in [("solid-placement", 1), ("solid-placement-pairs", 2)]:
        deployments = [defense.protect(victim, None) for defense in plugins(name, "defenses", "quick")[:-1]]
        found = {tuple(sorted(set(map(victim.anatomy.block, each.secured)))) for each in deployments}
        assert found == {tuple(range(first, first + width)) for first in range(0, count, 2)}


def test_sizes_are_table_12s_on_llama_2s_proportions():
    net = tiny.network(layers=32, intermediate_size=86, num_key_value_heads=4)  # 4096 and 11008, over 128.
    victim = type("Victim", (), {"anatomy": Anatomy(net)})
    deployments = [defense.protect(victim, None) for defense in plugins("solid-size", "defenses", "paper")[:-1]]
    millions = [sum(net.get_parameter(name).numel() for name in each.secured) * 128**2 / 1e6 for each in deployments]
    share = 6738 / 100
    table = [
        0.25 * share,
        0.5 * share,
        50,
        share,
        100,
        160,
        200,
        300,
        7 * share,
        600,
        15 * share,
        30 * share,
        50 * share,
    ]
    assert millions == pytest.approx(table, rel=0.15)
