import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from huggingface_hub import constants

import bench
from bench import testing
from bench.models.size import Shape
from bench.records.built_in import catalogue_file
from bench.runner.fit import trial
from bench.runner.fit.memory import Machine, estimate, misfit
from bench.workflows.catalogue import built_in
from bench.workflows.plan import forecast
from bench.workflows.plan.architectures import architecture

# As their model cards and checkpoints give them.
PARAMETERS = {
    "meta-llama/Llama-2-70b-chat-hf": 68_976_648_192,
    "meta-llama/Llama-2-7b-chat-hf": 6_738_415_616,
    "mistralai/Mistral-7B-v0.1": 7_241_732_096,
    "microsoft/phi-2": 2_779_683_840,
    "microsoft/phi-1_5": 1_418_270_720,
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_the_shipped_architectures_have_the_published_sizes(name):
    assert Shape.of(architecture(name)).parameters == PARAMETERS[name]


def test_a_bare_config_gives_the_architecture(tmp_path):
    name = "microsoft/phi-2"
    architecture(name).save_pretrained(tmp_path)
    for model in (tmp_path, tmp_path / "config.json"):
        assert Shape.of(architecture(str(model))).parameters == PARAMETERS[name]


def test_a_70b_cell_is_planned_with_no_weights_and_no_data(command, tmp_path):
    assert constants.HF_HUB_OFFLINE
    name, size = next(iter(PARAMETERS.items()))
    flags = ["--config", "solid-table1", "--model", name, "--defense", "darknetz", "--seed", 42]
    flags += ["--device", "cuda", "--shards", 32]
    status, out, _ = command("plan", *flags, "--json")
    (cell,) = json.loads(out)
    assert (status, cell["measured"]) == (0, True)
    # The victim in bfloat16, and a float32 replica with its gradients and AdamW's two moments.
    assert 18 * size / 32 < cell["gpu_memory"] < 1.8 * 18 * size / 32
    assert "assume H100s" in command("plan", *flags)[1]
    assert not (tmp_path / "results").exists()


@pytest.fixture
def plans(monkeypatch):
    """Collects the `PlannedCell` behind each forecast."""
    seen = []
    monkeypatch.setattr(forecast, "duration", lambda plan, *_: seen.append(plan) or 0)
    monkeypatch.setattr(forecast, "speed_of", lambda plan: bench.workflows.plan.speed.ABSENT_GPU)
    return seen


SNAPSHOTS = """
import bench

class Snapshots(bench.Attack):
    name = "snapshots"

    def run(self, target):
        replica = target.replica()
        snapshots = [replica.copy_of(replica.weights) for _ in range(3)]
        replica.load({name: snapshots[0][name] for name in target.secured})
        return replica
"""
MEASURE = """
import gc, json, re, sys, bench
for attack in sys.argv[2:]:
    (record,) = bench.run("darknetz", attack, **json.loads(sys.argv[1]))
    assert record.status == "ok", record.reason
    gc.collect()
    print(1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak memory from /proc.")
def test_the_predicted_memory_is_a_real_runs_peak(world, tmp_path):
    """The attacks run in order of their memory, so each sets the process's peak. `untrained` gives the fixed costs."""
    model = testing.save(tmp_path / "model", layers=4, hidden_size=768, intermediate_size=3072)
    (tmp_path / "snapshots.py").write_text(SNAPSHOTS)
    settings = world.settings(model=str(model), tasks=[], limit=2, fidelity_tokens=128, query_length=8, flops=1e12)
    settings |= {"query_tokens": 170, "out": str(tmp_path / "out"), "plugins": [str(tmp_path / "snapshots.py")]}
    attacks = ["untrained", "snapshots", "ft-all:batch=1,epochs=1"]
    least, *predicted = (cell.memory for cell in bench.forecast("darknetz", attacks, **settings))
    run = subprocess.run([sys.executable, "-c", MEASURE, json.dumps(settings), *attacks], stdout=subprocess.PIPE)
    fixed, *peaks = map(int, run.stdout.split())
    assert [memory - least for memory in predicted] == pytest.approx([peak - fixed for peak in peaks], rel=0.2)
    assert 3e8 < peaks[0] - fixed < peaks[1] - fixed
    assert fixed < least < fixed + 1.2e9


@pytest.mark.parametrize("family", testing.FAMILIES)
def test_a_trial_sees_the_weights_that_each_family_trains(family, tmp_path, plans):
    net = testing.network(family, layers=2)
    net.config.save_pretrained(tmp_path / family)
    bench.forecast("darknetz", "ft-closed", model=str(tmp_path / family), device="cpu", profile="offline")
    layer, usage = Shape.of(net.config).layer_parameters, plans[0].measured
    assert (usage.trained_parameters, usage.backward_layers) == (layer, 1)


def test_a_trial_sees_an_attacks_later_stages_on_a_small_budget(world, tmp_path, plans):
    bench.forecast("darknetz", "ft-tuned", out=tmp_path, **world.settings(flops=1e7))
    assert plans[0].measured.trained_parameters == plans[0].shape.parameters


def test_a_trial_sees_an_attack_train_fewer_layers_on_a_smaller_budget(world, tmp_path, plans):
    for flops in (1e8, 1e12):
        bench.forecast("sap-dp", "sem-tuned", out=tmp_path, **world.settings(flops=flops))
    assert [plan.measured.backward_layers for plan in plans] == [1, 2]


@pytest.mark.parametrize("attack", ["ft-all:epochs=2", "sem:epochs=3"])
def test_the_predicted_flops_are_near_those_that_the_meter_counts(attack, world, tmp_path, plans):
    settings = {"flops": 1e12, "query_tokens": 1000, "limit": 2, "defaults": {attack.split(":")[0]: {"batch": 2}}}
    (cell,) = bench.forecast("darknetz", attack, out=tmp_path, **world.settings(**settings))
    (record,), (plan,) = world.run("darknetz", attack, tmp_path, **settings), plans
    flops = plan.measured.passes * plan.pass_flops
    assert (cell.id, flops) == (record.id, pytest.approx(record.cost.flops, rel=1 / 3))


def test_a_7b_model_on_gpus_is_sized_and_refused_with_the_fixes(plans):
    weights, box = PARAMETERS["meta-llama/Llama-2-7b-chat-hf"], Machine(64, 1e12, 8, 80e9)
    searched, trained = bench.forecast("solid", ["untrained", "ft-all"], profile="paper", device="cuda", seeds=1)
    assert 2 * weights < searched.gpu_memory < 2.5 * weights  # SOLID redraws every weight, but a layer at a time.
    # Main memory holds the model as it loads, and then a checkpoint: float32 weights and two moments.
    assert [searched.memory - 2e9, trained.memory - 2e9] == pytest.approx([2 * weights, 12 * weights])
    plan = plans[1]
    assert "Try --shards 2, or an attack that trains fewer weights" in misfit(plan, [box], 1)
    assert misfit(plan, [box], 4) is None
    assert "under torchrun" in misfit(plan, [replace(box, gpus=1)], 1)
    assert "of memory" in misfit(plan, [Machine(8, 32e9, 1, 1e12)], 1)
    # A base is whole in memory only while it is scored, which is never at the same time as training.
    scoring, training = (estimate(replace(one, has_base=True), one.measured, 1).gpu_memory for one in plans)
    assert (scoring, training) == (pytest.approx(4 * weights, rel=0.05), trained.gpu_memory)


@pytest.mark.parametrize("defense", ["darknetz", "arrowcloak"])
def test_by_default_7b_trains_on_one_card_of_80_gb(defense, plans):
    model = "meta-llama/Llama-2-7b-chat-hf"
    (cell,) = bench.forecast(defense, "ft-all", model=model, profile="offline", device="cuda", dtype="bfloat16")
    assert (cell.measured, cell.state) == (True, "to run")
    assert 2 * PARAMETERS[model] < cell.gpu_memory < 80e9
    assert 0 < plans[0].measured.adapter_parameters < plans[0].measured.trained_parameters


class Endless(bench.Attack):
    name = "endless"
    computes: bool

    def run(self, target):
        while target.meter.flops_left:
            torch.ones(1000, 1000) if self.computes else target.meter.charge(1e6)


@pytest.mark.parametrize("computes", [True, False])
def test_a_trial_ends_an_attack_that_would_go_on(computes, world, tmp_path, plans):
    bench.forecast("darknetz", Endless(computes=computes), out=tmp_path, **world.settings())
    assert (plans[0].measured.applies, plans[0].measured.finished) == (True, False)


class FailsWhenNarrow(bench.Attack):
    name = "fails-when-narrow"

    def run(self, target):
        assert target.anatomy.hidden_size != trial.WIDTH
        return target.replica()


def test_a_trial_that_fails_refuses_no_run(world, tmp_path, monkeypatch, plans):
    (cell,) = bench.forecast("darknetz", FailsWhenNarrow(), out=tmp_path, **world.settings())
    machine = Machine(2, 0.8 * estimate(plans[0], trial.Usage(), 1).memory + 1)
    assert not cell.measured
    assert not machine.holds(estimate(plans[0], plans[0].upper_bound, 1))
    monkeypatch.setattr(Machine, "here", lambda folder: machine)
    assert world.run("darknetz", FailsWhenNarrow(), tmp_path, limit=2)[0].status == "ok"


def test_no_trial_is_run_twice_or_for_a_run_that_surely_fits(world, tmp_path, monkeypatch):
    trials, run = [], trial.Trial.run
    monkeypatch.setattr(trial.Trial, "run", lambda self: trials.append(self) or run(self))
    world.run("layers:layers=1", "untrained:init=model", tmp_path, limit=2)
    assert not trials
    for _ in range(2):
        bench.forecast("layers:layers=1", "untrained:init=model", out=tmp_path, **world.settings(seeds=[1, 2]))
    assert len(trials) == 1


def test_plan_says_which_cells_are_stored(world, command):
    flags = ["--defense", "fully-secured", "--attack", "untrained", *world.flags()]
    command("run", *flags, "--wandb", "off")
    status, out, _ = command("plan", *flags, "--attack", "sem", "--attack", "ft-all", "--json")
    assert (status, [cell["state"] for cell in json.loads(out)]) == (0, ["stored", "not applicable", "to run"])
    assert "1 stored, 1 to run" in command("plan", *flags, "--attack", "ft-all")[1]


def test_plan_sizes_each_budget_by_itself_with_or_without_the_weights(world, command, tmp_path):
    testing.network().config.save_pretrained(tmp_path / "bare")
    for model in ([], ["--model", tmp_path / "bare"]):
        flags = ["--defense", "darknetz", "--attack", "ft-all", "--budget", "200", "--budget", "2k"]
        flags += [*world.flags(query_tokens=None, flops=None), *model]
        small, large = json.loads(command("plan", *flags, "--json")[1])
        assert [(cell["query_tokens"], bool(cell["id"])) for cell in (small, large)] == [
            (200, not model),
            (2000, not model),
        ]
        assert large["flops"] == pytest.approx(10 * small["flops"])
    assert "with 2,000 query tokens" in command("plan", *flags)[1]


def test_what_cant_fit_is_refused_before_it_starts(world, command, monkeypatch):
    monkeypatch.setattr(Machine, "here", lambda folder: Machine(2, 1e8))
    flags = ["run", "--defense", "darknetz", "--attack", "untrained", "--wandb", "off", *world.flags()]
    status, _, error = command(*flags)
    assert (status, "of memory" in error, "[1/1]" in error) == (2, True, False)
    assert command(*flags, "--no-check-fit")[0] == 0


def test_the_shipped_catalogue_is_current():
    assert catalogue_file().read_text(encoding="utf-8") == built_in(), "Run `make generated`."


@pytest.mark.parametrize("word", ["--help", "list"])
def test_help_and_list_import_nothing_heavy(word):
    code = "import sys, atexit, bench.cli.main as cli; atexit.register(lambda: print(*sys.modules)); cli.main()"
    printed = subprocess.run(
        [sys.executable, "-c", code, word], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "typer" in printed
    assert not {"torch", "numpy", "transformers"} & set(printed)
