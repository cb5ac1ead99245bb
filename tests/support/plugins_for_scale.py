"""Plugins that other processes load: they stop, or die, at a step that a file beside the results names."""

import os
import signal
import time
from pathlib import Path

import torch

import bench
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
            steps.write(f"{step} {__file__}\n")
        for file in folder.glob(f"{step}-*"):
            file.unlink(missing_ok=True)
            if file.name.endswith(("STOP", "CONT")):
                time.sleep(5)  # For a checkpoint to reach the run's own disk, or a signal to come.
            os.kill(os.getpid(), getattr(signal, file.name.partition("-")[2]))


class Noisy(bench.Attack):
    """Two stages, whose queries and losses both draw random numbers."""

    name = "noisy"

    def run(self, target):
        replica, computed = target.replica(), []

        def ask(batch):
            return target.logits(batch), torch.rand((), generator=target.generator)

        def loss(batch, asked):
            computed.append(batch)
            fuse(len(computed))
            logits = replica.logits(batch)
            noise = asked[1] * torch.rand(logits.shape, generator=target.generator) + torch.rand(logits.shape)
            return bench.kl_divergence(asked[0].read(), logits + noise)

        for name, weights, share in (("closed", set(target.secured), 0.5), ("all", list(replica.weights), 1.0)):
            batches = bench.Batch.group(target.queries[:60], 4)
            stage = bench.Stage(name, batches, ask, loss, weights, bench.adamw(3e-3), epochs=4, share=share, clip=1.0)
            bench.train(target, replica, stage)
        return replica
