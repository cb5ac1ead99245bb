"""What `bench cache` lists and removes."""

import json
import os

import bench


def test_cache_shows_and_prunes_but_spares_records_and_running_cells(world, command, tmp_path):
    (record,) = world.run("darknetz", "untrained", "results")
    store = bench.Store("results")
    for id in (record.id, "running", "stopped"):
        (store.checkpoints(id) / "code").mkdir(parents=True)
        (store.checkpoints(id) / "code" / "stage").write_bytes(b"x" * 1000)
        os.utime(store.checkpoints(id) / "code" / "stage", (1e9, 1e9))

    def left(*flags):
        return {kind["kind"]: kind["bytes"] for kind in json.loads(command("cache", "--json", *flags)[1])}

    assert left()["checkpoints"] == 3000
    assert left("--prune")["checkpoints"] == 2000
    assert left("--prune", "--kind", "scores", "--older-than", "1")["scores"] > 0
    with store.claim("running"):
        pruned = left("--prune", "--kind", "scores", "--kind", "checkpoints")
    assert (pruned["checkpoints"], pruned["scores"], store.ids()) == (1000, 0, [record.id])
    assert "Did you mean 'scores'" in command("cache", "--prune", "--kind", "score")[2]
    assert "checkpoints" in command("cache")[1]


def test_pruning_all_leaves_nothing_of_a_run_in_either_cache(world, tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE_DIR", str(tmp_path / "user"))
    world.run("none", "untrained", tmp_path / "out")

    def cached():
        return [*(tmp_path / "user").rglob("*.json"), *(tmp_path / "out" / "cache").rglob("*.json")]

    assert {"file-notices", "scores"} <= {file.parent.name for file in cached()}
    bench.cache(tmp_path / "out", prune=True, kinds="all")
    assert cached() == []
