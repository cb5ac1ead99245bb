"""Times scoring beside stock lm-eval's HFLM at its best batch size, in one process, on one model in one dtype.

    python benchmarks/scoring_speed.py --data-dir DIR [--model ID] [--items N] [--subjects a,b]

Both sides answer the same requests, from text to log-probabilities; loading data and writing prompts are left out.
HFLM's batch size is first chosen for each workload on a few items, and then it runs the whole workload at that size.
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from lm_eval.models.huggingface import HFLM
from lm_eval_agreement import load

from bench.data.folder import DataFolder
from bench.models.hardware import describe_hardware, keep_freed_memory
from bench.models.predictor import Predictor
from bench.scoring.benchmarks import find_benchmark
from bench.scoring.builtin import BuiltinTask
from bench.scoring.likelihood import encode_pair, likelihoods
from bench.scoring.options import TaskOptions
from bench.scoring.questions import ask

QUICK = ("piqa", "arc_easy", "lambada_openai", "hellaswag")
T = TypeVar("T")


def timed(work: Callable[[], T]) -> tuple[float, T]:
    """Both sides return Python floats, so a GPU has finished when they return."""
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def items_of(name: str, options: TaskOptions) -> list[list[Any]]:
    found = find_benchmark(name)
    if found is None:
        sys.exit(f"There is no benchmark {name!r}. Give --subjects as MMLU names them, such as anatomy.")
    return [question.requests for question in ask(BuiltinTask(name, *found, options).parts, None)]


def stock(predictor: Predictor, items: list[list[Any]], batch_size: int) -> tuple[float, list[Any]]:
    lm = HFLM(predictor.net, tokenizer=predictor.codec.tokenizer, batch_size=batch_size)
    return timed(lambda: lm.loglikelihood([request for item in items for request in item], disable_tqdm=True))


def ours(predictor: Predictor, items: list[list[Any]]) -> tuple[float, list[Any]]:
    pairs = [request.args for item in items for request in item]
    return timed(lambda: likelihoods(predictor, [encode_pair(predictor.codec, *pair) for pair in pairs]))


def best_batch_size(predictor: Predictor, items: list[list[Any]], sizes: list[int], count: int) -> int:
    """Tried on requests of middling length, which pad each other as little as neighbours do in a whole run."""
    # HFLM runs one sequence for all the one-token choices of an item.
    single = all(len(encode_pair(predictor.codec, *request.args).continuation) == 1 for request in items[0])
    units = items if single else [[request] for item in items for request in item]
    units = sorted(units, key=lambda unit: len(predictor.codec.encode("".join(unit[0].args))))
    trial = units[max(len(units) - count, 0) // 2 :][:count]
    seconds = {size: stock(predictor, trial, size)[0] for size in sizes}
    print(f"  seconds by batch size: { {size: round(s, 2) for size, s in seconds.items()} }", file=sys.stderr)
    return min(seconds, key=seconds.__getitem__)


def main() -> None:
    def numbers(text: str) -> list[int]:
        return [int(part) for part in text.split(",")]

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--items", type=int, default=100, help="of each quick task")
    parser.add_argument("--subjects", default="abstract_algebra,medical_genetics")
    parser.add_argument("--subject-items", type=int, help="cut the subjects short, to try the script out")
    parser.add_argument("--batch-sizes", type=numbers, default=[2, 4, 8, 16, 32], help="for the quick tasks")
    parser.add_argument("--mmlu-batch-sizes", type=numbers, default=[1, 2, 4, 8])
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--same-allocator", action="store_true", help="let glibc keep freed memory for HFLM too")
    args = parser.parse_args()

    if args.same_allocator:
        keep_freed_memory()
    predictor, data = load(args.model, args.dtype, args.device), DataFolder(args.data_dir)
    quick = {name: items_of(name, TaskOptions(data, args.items)) for name in QUICK}
    subjects = [f"mmlu_{subject}" for subject in args.subjects.split(",")]
    mmlu = {name: items_of(name, TaskOptions(data, args.subject_items)) for name in subjects}
    # Neither side should pay for the first touch of the weights.
    stock(predictor, quick["piqa"][:2], 2)
    ours(predictor, quick["piqa"][:2])

    print(f"{args.model}, {args.dtype}, {describe_hardware(args.device)}, torch {torch.__version__}\n")
    print("| workload | items | HFLM's batch size | HFLM, s | ours, s | times faster | largest log-probability gap |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    groups = (("quick tasks", quick, args.batch_sizes), ("5-shot MMLU", mmlu, args.mmlu_batch_sizes))
    # HFLM goes first, since the allocator setting that the harness makes can't be undone.
    baseline = {}
    for _, workloads, sizes in groups:
        for name, items in workloads.items():
            size = best_batch_size(predictor, items, sizes, max(sizes))
            baseline[name] = (size, *stock(predictor, items, size))
    keep_freed_memory()
    for title, workloads, _ in groups:
        rows = []
        for name, items in workloads.items():
            (size, slow, theirs), (fast, found) = baseline[name], ours(predictor, items)
            gap = max(abs(a[0] - b[0]) for a, b in zip(theirs, found, strict=True))
            rows.append((len(items), slow, fast, gap))
            print(f"| `{name}` | {len(items)} | {size} | {slow:.1f} | {fast:.1f} | {slow / fast:.2f} | {gap:.1e} |")
        count, slow, fast, _ = map(sum, zip(*rows, strict=True))
        gap = max(row[3] for row in rows)
        print(f"| **{title}** | {count} | | {slow:.1f} | {fast:.1f} | **{slow / fast:.2f}** | {gap:.1e} |", flush=True)


if __name__ == "__main__":
    main()
