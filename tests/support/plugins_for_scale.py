"""Attacks that other processes load, and that fail or signal their own process on purpose."""

import os
import signal
import time
from pathlib import Path

import torch

import bench
from bench.common import distributed
from bench.training import checkpoints


def fuse(step):
    """The folder in BENCH_TEST_FUSE may hold a file STEP-SIGNAL, which sends that signal once."""
    folder = Path(os.environ.get("BENCH_TEST_FUSE", "/nonexistent"))
    if folder.exists():
        checkpoints.INTERVAL, checkpoints.CHEAP, checkpoints.WRITING_SHARE = (
            0.05 * (folder / "often").exists() or 1e9,
            0,
            1e9,
        )
        with (folder / "steps").open("a") as steps:
            steps.write(f"{step}\n")
        for file in folder.glob(f"{step}-*"):
            file.unlink(missing_ok=True)
            if file.name.endswith("CONT"):
                time.sleep(5)  # The test's own signal arrives meanwhile.
            os.kill(os.getpid(), getattr(signal, file.name.partition("-")[2]))


class Noisy(bench.Attack):
    """Two stages, whose queries and losses both draw random numbers."""

    name = "noisy"

    def run(self, target):
        replica, computed = target.replica(), []
        is_real_run = target.anatomy.hidden_size == 32  # The memory check's trial runs on a model of another width.

        def ask(batch):
            return target.logits(batch), torch.rand((), generator=target.generator)

        def loss(batch, asked):
            computed.append(batch)
            if is_real_run:
                fuse(len(computed))
            logits = replica.logits(batch)
            noise = asked[1] * torch.rand(logits.shape, generator=target.generator) + torch.rand(logits.shape)
            return bench.kl_divergence(asked[0].read(), logits + noise)

        for name, weights, share in (("closed", set(target.secured), 0.5), ("all", list(replica.weights), 1.0)):
            batches = bench.Batch.group(target.queries[:60], 4)
            stage = bench.Stage(name, batches, ask, loss, weights, bench.adamw(3e-3), epochs=4, share=share, clip=1.0)
            bench.train(target, replica, stage)
        return replica


class Fails(bench.Attack):
    """Raises on the last rank, or on all. The others sleep, as if in an NCCL collective that a peer never joins."""

    name = "fails"
    everywhere: bool = False

    def run(self, target):
        if self.everywhere or distributed.rank() == distributed.world_size() - 1:
            raise ValueError("Something broke.")
        time.sleep(600)
