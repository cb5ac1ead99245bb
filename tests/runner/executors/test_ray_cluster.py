import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import transformers
from comparing import close, same
from places import SUPPORT
from ray_cluster import local_cluster

import bench
from bench.common.tensor_files import read_tensors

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


def test_a_matrix_on_two_nodes_with_one_killed_gives_the_local_records(world, tmp_path, monkeypatch):
    fuse, matrix = tmp_path / "fuse", (["darknetz"], ["noisy", "sem"])
    fuse.mkdir()
    for name in ("often", "20-SIGSTOP"):
        (fuse / name).touch()
    local = world.run(*matrix, tmp_path / "local", plugins=[PLUGINS])
    with local_cluster(WORKER, WORKER, BENCH_TEST_FUSE=str(fuse)) as (cluster, nodes):
        with pytest.raises(bench.InputError, match="needs 1 GPUs, and no machine has over 0"):
            world.run(*matrix, tmp_path / "out", plugins=[PLUGINS], executor="ray", device="cuda", check_fit=False)
        monkeypatch.chdir(tmp_path)  # The workers were started in another folder.
        shutil.copy(world.queries, "queries.jsonl")
        mine = Path("/proc/self/cwd")  # Like a local disk, this path leads somewhere else in every node's processes.
        for out, queries, unseen in [
            (mine / "out", "queries.jsonl", "out"),
            ("out", mine / "queries.jsonl", "queries"),
        ]:
            with pytest.raises(bench.InputError, match=f"doesn't share {mine / unseen}"):
                world.run("darknetz", "sem", out, executor="ray", queries=str(queries))
        assert not bench.Store("out").ids()
        over = threading.Event()
        killer = threading.Thread(target=kill_the_node_that_stops, args=(cluster, nodes, over), daemon=True)
        killer.start()
        options = {"plugins": [PLUGINS], "executor": "ray", "save_replica": tmp_path / "copies"}
        remote = world.run(*matrix, tmp_path / "out", **options)
        over.set()
        killer.join()
        assert len(cluster.worker_nodes) == 1
        (sharded,) = world.run("darknetz", "sem", "sharded", executor="ray", shards=2, queries="queries.jsonl")
        steps = (fuse / "steps").read_text().split()
        (fuse / "often").rename(fuse / "10-SIGCONT")
        threading.Thread(target=interrupt_once_gone, args=[fuse / "10-SIGCONT"], daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            world.run("darknetz", "noisy", tmp_path / "stopped", plugins=[PLUGINS], executor="ray")
    assert [len(read_tensors(file)["steps"]) for file in tmp_path.glob("stopped/cache/checkpoints/*/*/stage-*")] == [9]
    assert list(map(same, remote)) == list(map(same, local))
    assert sharded.metrics == close(local[1].metrics | {"delta_adr": sharded.metrics.get("delta_adr")}, 1e-4)
    assert steps.count("1") == 2
    assert len(steps) < local[0].cost.steps + 19  # It resumed on the other node.
    assert [transformers.AutoConfig.from_pretrained(copy).model_type for copy in (tmp_path / "copies").iterdir()] == [
        "llama"
    ] * 2
    assert len(list(tmp_path.glob("out/cache/scores/*.json"))) == 3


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
from bench.runner.executors.ray_cluster import RayExecutor
with contextlib.ExitStack() as stack:
    try:
        print("nodes:", len(RayExecutor(bench.Store(sys.argv[1]), [], 1, stack).machines()))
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
