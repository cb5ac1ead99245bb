import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch
from places import SUPPORT

import bench
from bench.common import distributed
from bench.common.tensor_files import read_tensors

PLUGINS = SUPPORT / "plugins_for_scale.py"


def ranks_of(pid):
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.Error):
            found += [child] * ("bench.runner.executors.elastic" in child.cmdline())
    return found


def test_one_ranks_error_fails_its_cell_within_a_minute_and_the_next_cell_runs(world, tmp_path):
    times, left = [], []

    class Clock(bench.Observer):
        def started(self, cell):
            times.append(time.time())

        def finished(self, record):
            times.append(time.time())
            left.extend(ranks_of(os.getpid()))

    options = {"plugins": [PLUGINS], "shards": 2, "observers": [Clock()]}
    failed, following = world.run("darknetz", ["fails", "untrained"], tmp_path, **options)
    assert (failed.status, failed.reason, following.status) == ("failed", "ValueError: Something broke.", "ok")
    assert bench.Store(tmp_path).get(failed.id).reason == failed.reason
    assert times[1] - times[0] < 60
    assert not left


def test_ctrl_c_saves_every_rank_of_a_script_with_no_main_guard_and_no_rank_outlives_it(world, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import bench
options = dict(out="out", plugins=[{str(PLUGINS)!r}], shards=2, **{world.settings()!r})
try:
    bench.run("darknetz", "noisy", **options)
except KeyboardInterrupt:
    bench.run("darknetz", "noisy", **options)
""")

    def pause_at(step):
        (fuse := tmp_path / f"{step}-SIGCONT").touch()
        while fuse.exists():
            assert script.poll() is None
            time.sleep(0.05)

    environment = {**os.environ, "BENCH_TEST_FUSE": str(tmp_path)}
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, env=environment) as script:
        try:
            pause_at(10)
            script.send_signal(signal.SIGINT)
            pause_at(2)
            saved = [len(read_tensors(file)["steps"]) for file in tmp_path.glob("out/cache/checkpoints/*/*/stage-*")]
            ranks = ranks_of(script.pid)
        finally:
            script.kill()
    assert (saved, len(ranks)) == ([9, 9], 2)
    psutil.wait_procs(ranks, timeout=3)  # Left alone, they would pause for 5 seconds.
    assert all(not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE for rank in ranks)


def test_the_collectives_timeout_comes_from_the_environment(world, tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_COLLECTIVE_TIMEOUT", "7200")
    with distributed.process_group(0, 1, "cpu", (tmp_path / "group").as_uri()):
        backend = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
        assert backend.options._timeout.total_seconds() == 7200
    monkeypatch.setenv("BENCH_COLLECTIVE_TIMEOUT", "2h")
    with pytest.raises(bench.InputError, match="BENCH_COLLECTIVE_TIMEOUT can't be '2h'"):
        world.run("darknetz", "untrained", tmp_path, shards=2)
