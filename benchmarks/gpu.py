"""Measures training, scoring and whole commands on one GPU, beside their peers and their targets on an H100.

    python benchmarks/gpu.py --data-dir DIR [--tokenizer ID] [--only sem,ft-all,scoring,commands]
    python benchmarks/gpu.py --data-dir DIR --toy

The models are random Llamas, so only the tokenizer is downloaded. The commands need 30 GB of temporary disk.
`--toy` runs every part on tiny models on the CPU, to try the script out. Its figures mean nothing.
A part that fails is reported, and the others still run.
"""

import argparse
import gc
import logging
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from gpu_training import Stopwatch, Workload, gkd, plain_ft_all, plain_sem, through_the_harness
from lm_eval.models.huggingface import HFLM
from scoring_speed import QUICK, items_of, pairs_of, timed
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import bench
from bench.data.folder import DataFolder
from bench.models.codec import Codec
from bench.models.hardware import describe_hardware
from bench.models.inference.likelihood import encode_pairs
from bench.tasks.options import TaskOptions

SIZES = {
    "7B": (32, 4096, 11008, 32, 32, False),
    "1.7B": (24, 2048, 8192, 32, 32, True),
    "135M": (30, 576, 1536, 9, 3, True),
}
TOY_SIZE = (3, 32, 64, 4, 2, True)
SIZE_FIELDS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "tie_word_embeddings"),
)
TOY_WORKLOAD = Workload(2, 4, 16, row=8, warm_steps=1, timed_steps=2, planned_steps=3, backend="eager")
SCORED_ITEMS, HFLM_BATCH = 200, 128
COMMAND_SECONDS = 120
"""A command is stopped at twice its target, which keeps the whole script under ten minutes."""
TUNING = 0.02
"""How far the victim of a disguise is from its base, relative to the size of its weights."""


class Line(NamedTuple):
    """One line of the table that is printed."""

    work: str
    ours: str
    peer: str
    target: str


class Benchmark:
    """The parts of the benchmark. Each public method yields the lines that it measures."""

    def __init__(self, data_dir: Path, tokenizer: str, toy: bool) -> None:
        self._data_dir, self._toy = data_dir, toy
        self._tokenizer = bench.testing.tokenizer() if toy else AutoTokenizer.from_pretrained(tokenizer)
        self._workload = TOY_WORKLOAD if toy else Workload()
        self.device, self._dtype = ("cpu", torch.float32) if toy else ("cuda", torch.bfloat16)

    def sem(self) -> Iterator[Line]:
        victim = self._random_model("7B")
        ours, flops = through_the_harness("sem", victim, self._tokenizer, self._workload)
        free_memory()
        peer = f"plain compiled loop: {beside(ours, plain_sem(victim, self._workload), flops)}"
        yield Line("`sem`, two layers of 7B", rate(ours, flops), peer, "500 TFLOP/s, and 1 times")

    def ft_all(self) -> Iterator[Line]:
        victim, work = self._random_model("1.7B"), "`ft-all`, 1.7B"
        ours, flops = through_the_harness("ft-all", victim, self._tokenizer, self._workload)
        free_memory()
        peer = f"plain compiled loop: {beside(ours, plain_ft_all(victim, self._workload), flops)}"
        yield Line(work, rate(ours, flops), peer, "460 TFLOP/s")
        free_memory()
        peer = f"`GKDTrainer`: {beside(ours, gkd(victim, self._tokenizer, self._workload), flops)}"
        yield Line(work, rate(ours, flops), peer, "2 times")

    def scoring(self) -> Iterator[Line]:
        options = TaskOptions(DataFolder(self._data_dir), SCORED_ITEMS)
        tasks = [items_of(name, options) for name in QUICK]
        for size in ("7B", "135M"):
            predictor = bench.Predictor(self._random_model(size), Codec(self._tokenizer))
            score_both(predictor, tasks[0][:2])  # Neither side pays for starting the device's libraries.
            ours, theirs = map(sum, zip(*(score_both(predictor, items) for items in tasks), strict=True))
            peer = f"lm-eval's `HFLM`: {theirs:.2f} s. Ours is {theirs / ours:.2f} times as fast"
            yield Line(f"scoring, {size}", f"{ours:.2f} s", peer, "2 times")

    def commands(self) -> Iterator[Line]:
        with tempfile.TemporaryDirectory() as name:
            base, victim, net = Path(name, "base"), Path(name, "victim"), self._random_model("7B")
            for folder in (base, victim):
                net.save_pretrained(folder)
                self._tokenizer.save_pretrained(folder)
                for weight in net.parameters():
                    weight += TUNING * weight.square().mean().sqrt() * torch.randn_like(weight)
            del net, weight
            free_memory()
            for defense, attack, *flags in (("solid", "sem"), ("arrowcloak", "mask-strip", "--base", base)):
                took = self._run_cold("--model", victim, "--defense", defense, "--attack", attack, *flags)
                yield Line(f"`bench run`, `{defense}` and `{attack}`, 7B, cold", took, "", "60 s")

    def _run_cold(self, *flags: object) -> str:
        """Time `bench run` in a process of its own, with nothing cached."""
        profile = ["--profile", "nightly", "--limit", 4] if self._toy else ["--profile", "quick"]
        with tempfile.TemporaryDirectory() as folder:
            words = ["run", *flags, *profile, "--data-dir", self._data_dir, "--out", folder, "--wandb", "off"]
            command = [sys.executable, "-c", "from bench.cli.main import main; main()", *map(str, words)]
            caches = dict.fromkeys(["BENCH_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"], f"{folder}/user-cache")
            start = time.perf_counter()
            try:
                subprocess.run(command, env=os.environ | caches, stdout=sys.stderr, timeout=COMMAND_SECONDS, check=True)
            except subprocess.TimeoutExpired:
                return f"over {COMMAND_SECONDS} s"
            seconds, (record,) = time.perf_counter() - start, bench.Store(folder).records()
        if record.status != "ok":
            raise RuntimeError(f"The cell did not finish: {record.reason}")
        cost = record.cost
        return f"{seconds:.0f} s. The attack took {cost.seconds:.0f} s and {(cost.peak_memory or 0) / 1e9:.1f} GB"

    def _random_model(self, size: str) -> Any:
        shape = dict(zip(SIZE_FIELDS, TOY_SIZE if self._toy else SIZES[size], strict=True))
        ids = {"bos_token_id": self._tokenizer.bos_token_id, "eos_token_id": self._tokenizer.eos_token_id}
        config = LlamaConfig(vocab_size=len(self._tokenizer), max_position_embeddings=4096, **shape, **ids)
        torch.manual_seed(0)
        with torch.device(self.device):
            return AutoModelForCausalLM.from_config(config, dtype=self._dtype).eval().requires_grad_(False)


def score_both(predictor: bench.Predictor, items: list[list[Any]]) -> tuple[float, float]:
    """Return the seconds in which we, and then lm-eval, turn the items' texts into log-probabilities."""
    pairs, requests, codec = pairs_of(items), [request for item in items for request in item], predictor.codec
    ours, _ = timed(pairs, lambda: bench.likelihoods(predictor, encode_pairs(codec, pairs)))
    peer = HFLM(predictor.net, tokenizer=codec.tokenizer, batch_size=HFLM_BATCH)
    # cuDNN's attention plans each new shape, which slows lm-eval down. It is timed at its best.
    backends = torch.nn.attention.SDPBackend
    with torch.nn.attention.sdpa_kernel([backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION, backends.MATH]):
        return ours, timed(pairs, lambda: peer.loglikelihood(requests, disable_tqdm=True))[0]


def rate(run: Stopwatch, token_flops: float) -> str:
    """Describe a run's speed. Every run is credited with the FLOPs that the harness charges for a token."""
    warm_up = f"{run.warm_up_seconds:.0f} s of warm-up that compiled {run.graphs} graphs"
    return f"{run.tokens_a_second * token_flops / 1e12:.3g} TFLOP/s, after {warm_up}"


def beside(ours: Stopwatch, peer: Stopwatch, token_flops: float) -> str:
    return f"{rate(peer, token_flops)}. Ours is {ours.tokens_a_second / peer.tokens_a_second:.2f} times as fast"


def free_memory() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def main(arguments: list[str] | None = None) -> int:
    parts = ("sem", "ft-all", "scoring", "commands")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--only", type=lambda text: text.split(","), default=parts)
    parser.add_argument("--toy", action="store_true")
    args = parser.parse_args(arguments)
    if not set(args.only) <= set(parts):
        parser.error(f"--only takes some of {','.join(parts)}.")
    if not (args.toy or torch.cuda.is_available()):
        parser.error("There is no GPU. Give --toy to try the script on the CPU.")

    benchmark, failed, start = Benchmark(args.data_dir, args.tokenizer, args.toy), False, time.perf_counter()
    print(f"{describe_hardware(benchmark.device)}, torch {torch.__version__}\n")
    print("| Work | Ours | Peer | Target on an H100 |\n| --- | --- | --- | --- |", flush=True)
    for part in args.only:
        try:
            for line in getattr(benchmark, part.replace("-", "_"))():
                print(f"| {' | '.join(line)} |", flush=True)
        except Exception:
            traceback.print_exc()
            print(f"| {part} | failed | | |", flush=True)
            failed = True
        free_memory()
    print(f"\nAll of this took {time.perf_counter() - start:.0f} s.")
    return int(failed)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("bench").setLevel(logging.INFO)  # The harness says when it falls back to slower kernels.
    sys.exit(main())
