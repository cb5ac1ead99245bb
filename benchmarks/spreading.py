"""Runs one matrix locally, on a two-node Ray cluster that loses a node, and sharded over two processes.

    python benchmarks/spreading.py

It uses the `nightly` profile, which needs no dataset, with one thread to a process so that the arithmetic is the same.
"""

import os
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import psutil
from comparing import same
from ray_cluster import local_cluster

import bench

MATRIX = (["solid", "darknetz"], ["ft-all", "sem"])


def kill_a_busy_node(cluster: Any, node: Any) -> None:
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    while not (busy := [child for child in raylet.children(recursive=True) if child.cpu_times().user > 12]):
        time.sleep(0.5)
    cluster.remove_node(node, allow_graceful=False)
    print(f"Killed a node with {len(busy)} cell running.", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        local = bench.run(*MATRIX, profile="nightly", out=f"{folder}/local")
        worker = {"num_cpus": 1, "memory": 8e9}
        with local_cluster(worker, worker) as (cluster, nodes):
            threading.Thread(target=kill_a_busy_node, args=(cluster, nodes[0]), daemon=True).start()
            remote = bench.run(*MATRIX, profile="nightly", out=f"{folder}/ray", executor="ray")
        alike = sum(same(a) == same(b) for a, b in zip(local, remote, strict=True))
        print(f"On Ray, {alike} of {len(local)} records are the same.")
        # Pythia's logits are too sensitive to rounding for this, even between two batch sizes of one process.
        small = {
            "profile": "nightly",
            "model": "HuggingFaceTB/SmolLM2-135M",
            "limit": 8,
            "milestones": [],
            "flops": 2.5e12,
        }
        for attack in ("ft-all:batch=2", "sem:batch=4,epochs=1"):
            (one,), (two,) = (bench.run("layers", attack, out=f"{folder}/{n}", shards=n, **small) for n in (1, 2))
            gaps = {"kl": abs(two.metrics["kl"] / one.metrics["kl"] - 1), "scores": float(one.items != two.items)}
            gaps["loss"] = max(abs(b.loss / a.loss - 1) for a, b in zip(one.curve, two.curve, strict=True))
            print(f"Sharded, {attack} differs by", {name: f"{gap:.1e}" for name, gap in gaps.items()}, flush=True)


if __name__ == "__main__":
    main()
