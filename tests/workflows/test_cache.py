"""What `bench cache` lists and removes."""

import bench


def test_pruning_all_leaves_nothing_of_a_run_in_either_cache(world, tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE_DIR", str(tmp_path / "user"))
    world.run("none", "untrained", tmp_path / "out")

    def cached():
        return [*(tmp_path / "user").rglob("*.json"), *(tmp_path / "out" / "cache").rglob("*.json")]

    assert {"file-notices", "scores"} <= {file.parent.name for file in cached()}
    bench.cache(tmp_path / "out", prune=True, kinds="all")
    assert cached() == []
