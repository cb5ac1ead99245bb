import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import transformers
from comparing import close, same
from places import SUPPORT
from ray_cluster import local_cluster

import bench
from bench.api.registry import Registry
from bench.common.tensor_files import read_tensors
from bench.runner.cells import plan
from bench.runner.executors.courier import Courier
from bench.runner.executors.jobs import Job
from bench.runner.executors.shipping import Luggage, read_chunk
from bench.runner.model_setup import ModelSetup, data_folder

PLUGINS = SUPPORT / "plugins_for_scale.py"
WORKER = {"num_cpus": 1, "memory": 8e9}


def kill_the_node_that_stops(cluster, nodes, over):
    """The attack stops its own process midway."""
    raylets = [(node, psutil.Process(node.all_processes["raylet"][0].process.pid)) for node in nodes]
    while len(cluster.worker_nodes) == len(nodes) and not over.wait(0.5):
        for node, raylet in raylets:
            for child in raylet.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    if child.status() == psutil.STATUS_STOPPED:
                        cluster.remove_node(node, allow_graceful=False)
                        child.kill()


def interrupt_once_gone(file):
    while file.exists():
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGINT)


def test_a_matrix_on_two_nodes_with_one_killed_gives_the_local_records(world, tmp_path):
    fuse, matrix = tmp_path / "fuse", (["darknetz"], ["noisy", "sem"])
    fuse.mkdir()
    for name in ("often", "20-SIGSTOP"):
        (fuse / name).touch()
    local = world.run(*matrix, tmp_path / "local", plugins=[PLUGINS])
    with local_cluster(WORKER, WORKER, BENCH_TEST_FUSE=str(fuse)) as (cluster, nodes):
        with pytest.raises(bench.InputError, match="needs 1 GPUs, and no machine has over 0"):
            world.run(*matrix, tmp_path / "out", plugins=[PLUGINS], executor="ray", device="cuda", check_fit=False)
        over = threading.Event()
        killer = threading.Thread(target=kill_the_node_that_stops, args=(cluster, nodes, over), daemon=True)
        killer.start()
        options = {"plugins": [PLUGINS], "executor": "ray", "save_replica": tmp_path / "copies"}
        remote = world.run(*matrix, tmp_path / "out", **options)
        over.set()
        killer.join()
        assert len(cluster.worker_nodes) == 1
        (sharded,) = world.run("darknetz", "sem", tmp_path / "sharded", executor="ray", shards=2)
        steps, files = zip(*(line.split() for line in (fuse / "steps").read_text().splitlines()), strict=True)
        (fuse / "often").rename(fuse / "10-SIGCONT")
        threading.Thread(target=interrupt_once_gone, args=[fuse / "10-SIGCONT"], daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            world.run("darknetz", "noisy", tmp_path / "stopped", plugins=[PLUGINS], executor="ray")
    assert [len(read_tensors(file)["steps"]) for file in tmp_path.glob("stopped/cache/checkpoints/*/*/stage-*")] == [9]
    assert list(map(same, remote)) == list(map(same, local))
    assert sharded.metrics == close(local[1].metrics | {"delta_adr": sharded.metrics.get("delta_adr")}, 1e-4)
    assert steps.count("1") == 2
    assert len(steps) < local[0].cost.steps + 19  # It resumed on the other node.
    assert str(PLUGINS) not in files
    assert [transformers.AutoConfig.from_pretrained(copy).model_type for copy in (tmp_path / "copies").iterdir()] == [
        "llama"
    ] * 2
    assert len(list(tmp_path.glob("out/cache/scores/*.json"))) == 3


def test_a_job_opens_where_none_of_its_files_are(world, tmp_path):
    home = shutil.copytree(world.model.parent, tmp_path / "home")
    (home / "helper.py").write_text("LAYER = 1\n")
    (home / "mine.py").write_text(
        "import bench, helper\n"
        "class Mine(bench.Defense):\n"
        "    name = 'mine'\n"
        "    notes: bench.OwnPath\n"
        "    plain: str\n"
        "    def protect(self, victim, context):\n"
        "        return bench.Deployment(secured=victim.anatomy.layer_weights([helper.LAYER]))\n"
    )
    own = replace(world, model=home / "victim", queries=home / "queries.jsonl", eval_data=home / "items.jsonl")
    flags = {
        **own.settings(),
        "defenses": [{"mine": dict.fromkeys(["notes", "plain"], str(home / "items.jsonl"))}],
        "attacks": ["sem"],
    }
    (cell,) = plan(
        {}, flags, Registry([home / "mine.py"]), lambda s: ModelSetup(s, data_folder(None), bench.Store(tmp_path))
    )
    job = Job.of(cell, [home / "mine.py"], None)
    luggage = Luggage(job, cell)
    home.rename(tmp_path / "away")
    opened = luggage.unpack(
        job, lambda path, offset: read_chunk(tmp_path / "away" / path.relative_to(home), offset)
    ).open()
    assert (opened.id, opened.code) == (cell.id, cell.code)
    assert Path(opened.defense.notes).read_text() == world.eval_data.read_text()
    assert opened.setup.source.folder.is_dir()


def test_the_courier_keeps_to_the_runs_files(tmp_path):
    (tmp_path / "secret").write_text("x")
    courier = Courier([], tmp_path / "out", [tmp_path / "out" / "cache"])
    with pytest.raises(PermissionError):
        courier.read(tmp_path / "out" / "cache" / ".." / ".." / "secret", 0)
    with pytest.raises(PermissionError):
        courier.write(tmp_path / "out" / "cache" / ".." / "records" / "a.json", "0" * 32, b"x")


def test_a_class_that_workers_cant_import_is_refused(world, tmp_path):
    class Inner(bench.Attack):
        name = "inner"

        def run(self, target):
            return target.replica()

    with pytest.raises(bench.InputError, match=r"can't import Inner.*--plugin"):
        world.run("darknetz", Inner(), tmp_path, shards=2)


def test_a_cluster_takes_only_its_own_token(tmp_path):
    join = """
import contextlib, sys
import bench
from bench.runner.executors.ray_cluster import Cluster
with contextlib.ExitStack() as stack:
    try:
        print("nodes:", len(Cluster(bench.Store(sys.argv[1]), [], 1, stack).machines()))
    except bench.InputError as error:
        print(error)
"""

    def joined(**changes):
        environment = {name: value for name, value in {**os.environ, **changes}.items() if value is not None}
        command = [sys.executable, "-c", join, tmp_path]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200, check=True).stdout

    token = "1" * 64
    with local_cluster(WORKER, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token) as (cluster, _):
        assert "nodes: 1" in joined(RAY_ADDRESS=cluster.address)
        for lacking in ({"RAY_AUTH_TOKEN": "2" * 64}, {"RAY_AUTH_TOKEN": None}, {"RAY_AUTH_MODE": "disabled"}):
            said = joined(RAY_ADDRESS=cluster.address, **lacking)
            assert "don't share a token" in said
            assert token not in said
