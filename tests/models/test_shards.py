import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from comparing import close, same
from places import SUPPORT

import bench
from bench import testing as tiny
from bench.common.tensor_files import read_tensors, write_tensors

PLUGINS = SUPPORT / "plugins_for_scale.py"


@pytest.mark.parametrize("count", [2, 3])
def test_sharded_training_equals_unsharded_and_no_process_holds_the_model(count, tmp_path):
    tiny.network(layers=8, hidden_size=512, intermediate_size=2048).bfloat16().save_pretrained(tmp_path / "wide")
    script = SUPPORT / "in_processes.py"
    started = [
        subprocess.Popen([sys.executable, script, str(number), str(count), tmp_path, tmp_path / "wide"])
        for number in range(count)
    ]
    assert [process.wait(600) for process in started] == [0] * count


def test_a_sharded_cell_matches_an_unsharded_one(world, tmp_path):
    heard = {"plain": [], "sharded": []}

    def run(name, **options):
        class Listener(bench.Observer):
            def progressed(self, activity, done, total):
                heard[name].append(activity.partition(":")[0])

            def stepped(self, point):
                heard[name].append(point.step)

        options.update(observers=[Listener()], save_replica=tmp_path / f"{name}-copy", milestones=[0.5])
        (record,) = world.run("solid:samples=8", "ft-all", tmp_path / name, **options)
        return same(record), transformers.AutoModelForCausalLM.from_pretrained(options["save_replica"]).state_dict()

    (plain, weights), (sharded, found) = run("plain"), run("sharded", shards=2)
    assert plain["status"] == "ok"
    assert sharded == close(plain, 1e-5)
    assert set(heard["sharded"]) == set(heard["plain"]) >= {"Training", 1, 2}
    torch.testing.assert_close(found, weights, atol=1e-5, rtol=0)


def under_torchrun(world, out, *attacks):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    tools = Path(sys.executable).parent
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", "--no-python", tools / "bench"]
    flags = ["--defense", "darknetz", *(f"--attack={name}" for name in attacks), "--plugin", PLUGINS, "--wandb", "off"]
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    return [*torchrun, *launch, "run", *flags, "--json", *world.flags(flops=2e8), "--out", out]


def test_torchrun_goes_on_after_an_error_on_every_rank_and_ends_after_an_error_on_one(world, tmp_path):
    command = under_torchrun(world, tmp_path, "fails:everywhere=true", "fails")
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode
    assert "Rank 1 failed without the others, so the run ends. ValueError: Something broke." in done.stderr
    assert [record.attack.params for record in bench.Store(tmp_path).records()] == [{"everywhere": True}]


def test_processes_under_torchrun_save_together_and_resume(world, tmp_path):
    command = under_torchrun(world, tmp_path / "out", "noisy")
    (tmp_path / "9-SIGTERM").touch()
    assert subprocess.run(command, env={**os.environ, "BENCH_TEST_FUSE": str(tmp_path)}).returncode
    assert len(list(tmp_path.glob("out/cache/checkpoints/*/*/stage-1.*"))) == 2
    (first,) = tmp_path.glob("out/cache/checkpoints/*/*/stage-1.process-0.1.safetensors")
    ahead = read_tensors(first)  # As if one process had written a later checkpoint, and the other had not.
    write_tensors(first.with_name("stage-1.process-0.0.safetensors"), {**ahead, "steps": ahead["steps"] * 2})
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Resumed a stage after its step 8" in done.stderr
    (found,) = map(bench.Record.model_validate, json.loads(done.stdout))
    (plain,) = world.run("darknetz", "noisy", tmp_path / "plain", plugins=[PLUGINS], flops=2e8)
    assert same(found) == close(same(plain), 1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--shards", "0"], "--shards can't be 0"), (["--shards", "2", "--device", "meta"], "meta")],
)
def test_wrong_shards_are_refused(flags, message, world, command):
    status, _, error = command("run", "--defense", "solid", "--attack", "sem", *world.flags(), *flags)
    assert status == 2
    assert message in error
