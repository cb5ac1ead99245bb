"""Runs one matrix locally, on a two-node Ray cluster that loses a node, and sharded over two processes.

    python benchmarks/spreading.py

It uses the `nightly` profile, which needs no dataset, with one thread to a process so that the arithmetic is the same.
Each sharded cell is compared with a control, which adds up the same gradients in another order without sharding.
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
SHARDED = [("darknetz", "ft-all:batch=2"), ("layers", "sem:batch=4,epochs=1"), ("layers", "ft-all:batch=2")]
# Pythia's logits are too sensitive to rounding to show a shard's error.
SMALL = {"profile": "nightly", "model": "HuggingFaceTB/SmolLM2-135M", "limit": 8, "milestones": [], "flops": 1.2e12}


def kill_a_busy_node(cluster: Any, node: Any) -> None:
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    while not (busy := [child for child in raylet.children(recursive=True) if child.cpu_times().user > 12]):
        time.sleep(0.5)
    cluster.remove_node(node, allow_graceful=False)
    print(f"Killed a node with {len(busy)} cell running.", flush=True)


def gaps(one: bench.Record, other: bench.Record) -> str:
    losses = [abs(b.loss / a.loss - 1) for a, b in zip(one.curve, other.curve, strict=True)]
    kl = abs(other.metrics["kl"] / one.metrics["kl"] - 1)
    return f"first loss {losses[0]:.0e}, any loss {max(losses):.0e}, KL {kl:.0e}, same items {one.items == other.items}"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        local = bench.run(*MATRIX, profile="nightly", out=f"{folder}/local")
        worker = {"num_cpus": 1, "memory": 8e9}
        with local_cluster(worker, worker) as (cluster, nodes):
            threading.Thread(target=kill_a_busy_node, args=(cluster, nodes[0]), daemon=True).start()
            remote = bench.run(*MATRIX, profile="nightly", out=f"{folder}/ray", executor="ray")
        alike = sum(same(a) == same(b) for a, b in zip(local, remote, strict=True))
        print(f"On Ray, {alike} of {len(local)} records are the same.")
        for defense, attack in SHARDED:
            one, two, control = (
                bench.run(defense, attack, out=f"{folder}/{name}", **SMALL, **options)[0]
                for name, options in (("one", {}), ("two", {"shards": 2}), ("control", {"pass_tokens": 8}))
            )
            print(f"{attack} against {defense}, {len(one.curve)} steps")
            print(f"  sharded: {gaps(one, two)}\n  in one process, a query at a time: {gaps(one, control)}", flush=True)


if __name__ == "__main__":
    main()
