"""Measures whether `torch.compile` saves more time than it takes on decoder layers, forward and backward.

python benchmarks/compiling.py [--model ID] [--device cuda] [--no-autocast]
"""

import argparse
import copy
import os
import statistics
import tempfile
import time
from typing import Any

import torch
from transformers import AutoModel

from bench.models.cpu.allocator import tune_allocator
from bench.models.hardware import describe_hardware


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--autocast", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    tune_allocator()
    eager = AutoModel.from_pretrained(args.model, dtype="float32").to(args.device)
    compiled = copy.deepcopy(eager)
    for layer in compiled.layers:
        layer.compile(dynamic=True)  # Queries differ in length.

    def step(net: Any, tokens: int) -> float:
        start, ids = time.perf_counter(), torch.arange(tokens, device=args.device)[None]
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=args.autocast):
            loss = net(ids, use_cache=False).last_hidden_state.square().mean()
        loss.backward()
        loss.item()
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        first = -step(eager, 500) + step(compiled, 500)
        turns = [(step(eager, tokens), step(compiled, tokens)) for tokens in range(440, 520, 10)]
    plain, fused = map(statistics.median, zip(*turns, strict=True))
    print(f"{args.model}, autocast {args.autocast}, {describe_hardware(args.device)}")
    print(f"Compiling takes {first:.0f} s. A step of 475 tokens then takes {fused:.2f} s, against {plain:.2f} s.")
    print(f"It pays back after {first / (plain - fused):.0f} steps." if fused < plain else "It never pays back.")


if __name__ == "__main__":
    main()
