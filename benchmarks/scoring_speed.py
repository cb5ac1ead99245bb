"""Times scoring beside stock lm-eval's HFLM at its best batch size, on one model in one dtype.

    python benchmarks/scoring_speed.py --data-dir DIR [--model ID] [--items N] [--subjects a,b]

Both sides answer the same requests, from text to log-probabilities; loading data and writing prompts are left out.
HFLM's batch size is first chosen for each workload on a few items. A shared machine's speed drifts within a minute,
so the two sides then take turns on shares of the workload. Ours runs in a process of its own, since the harness
changes the allocator's settings and HFLM should run as it does for its users.
"""

import argparse
import multiprocessing
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
from lm_eval.models.huggingface import HFLM
from lm_eval_agreement import load

from bench.data.folder import DataFolder
from bench.models.cpu.allocator import tune_allocator
from bench.models.hardware import describe_hardware
from bench.models.inference.likelihood import encode_pairs, likelihoods
from bench.models.inference.predictor import Predictor
from bench.tasks.lm_eval.paper_task import BuiltinTask
from bench.tasks.lm_eval.papers import find_benchmark
from bench.tasks.lm_eval.questions import ask
from bench.tasks.options import TaskOptions

QUICK = ("piqa", "arc_easy", "lambada_openai", "hellaswag")
QUICK_TURNS = 5
T = TypeVar("T")
Asked = tuple[str, str]
ModelSpec = tuple[str, str, str]
ItemRequests = list[list[Any]]
Timed = tuple[float, dict[Asked, float]]

loaded = cache(load)


def timed(pairs: list[Asked], work: Callable[[], Sequence[Any]]) -> Timed:
    """Time `work`. Both scorers return Python floats, so the GPU has finished when it returns."""
    start = time.perf_counter()
    results = work()
    return time.perf_counter() - start, {pair: result[0] for pair, result in zip(pairs, results, strict=True)}


def items_of(name: str, options: TaskOptions) -> ItemRequests:
    found = find_benchmark(name)
    if found is None:
        sys.exit(f"There is no benchmark {name!r}. Give --subjects as MMLU names them, such as anatomy.")
    return [question.requests for question in ask(BuiltinTask(name, *found, options).subtasks, None)]


def pairs_of(items: ItemRequests) -> list[Asked]:
    return [request.args for item in items for request in item]


def stock(predictor: Predictor, items: ItemRequests, batch_size: int) -> Timed:
    lm = HFLM(predictor.net, tokenizer=predictor.codec.tokenizer, batch_size=batch_size)
    requests = [request for item in items for request in item]
    return timed(pairs_of(items), lambda: lm.loglikelihood(requests, disable_tqdm=True))


def ours(model: ModelSpec, pairs: list[Asked]) -> Timed:
    predictor = loaded(*model)
    return timed(pairs, lambda: likelihoods(predictor, encode_pairs(predictor.codec, pairs)))


def sequences(predictor: Predictor, items: ItemRequests) -> ItemRequests:
    """Group the requests by the sequence that HFLM runs for them, in its order, the longest first."""
    # It runs one sequence for all the one-token choices of an item.
    single = all(len(request.continuation) == 1 for request in encode_pairs(predictor.codec, pairs_of(items)))
    units = items if single else [[request] for item in items for request in item]
    return sorted(units, key=lambda unit: -len(predictor.codec.encode("".join(unit[0].args))))


def best_batch_size(predictor: Predictor, units: ItemRequests, sizes: list[int]) -> int:
    """Find HFLM's fastest batch size, on requests of middling length that need as little padding as in a full run."""
    trial = units[max(len(units) - max(sizes), 0) // 2 :][: max(sizes)]
    seconds = {size: stock(predictor, trial, size)[0] for size in sizes}
    print(f"  seconds by batch size: { {size: round(s, 2) for size, s in seconds.items()} }", file=sys.stderr)
    return min(seconds, key=seconds.__getitem__)


def shares(values: list[T], count: int, multiple: int = 1) -> list[list[T]]:
    cuts = [-(-len(values) * turn // count // multiple) * multiple for turn in range(count + 1)]
    return [values[cuts[turn] : cuts[turn + 1]] for turn in range(count)]


def race(
    model: ModelSpec, other: Executor, items: ItemRequests, sizes: list[int], turns: int
) -> tuple[int, float, float, float]:
    """Time both scorers in alternation. Returns HFLM's batch size, its seconds, ours, and the largest difference.

    The workload is split so that HFLM runs the same batches as in an uninterrupted run.
    """
    predictor = loaded(*model)
    units = sequences(predictor, items)
    size = best_batch_size(predictor, units, sizes)
    slow, fast = [], []
    for their_share, our_share in zip(shares(units, turns, size), shares(items, turns), strict=True):
        slow.append(stock(predictor, their_share, size) if their_share else (0.0, {}))
        fast.append(other.submit(ours, model, pairs_of(our_share)).result())
    theirs, found = ({pair: value for _, some in side for pair, value in some.items()} for side in (slow, fast))
    gap = max(abs(theirs[pair] - found[pair]) for pair in pairs_of(items))
    return size, sum(seconds for seconds, _ in slow), sum(seconds for seconds, _ in fast), gap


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
        tune_allocator()
    model, data = (args.model, args.dtype, args.device), DataFolder(args.data_dir)
    quick = {name: items_of(name, TaskOptions(data, args.items)) for name in QUICK}
    subjects = [f"mmlu_{subject}" for subject in args.subjects.split(",")]
    mmlu = {name: items_of(name, TaskOptions(data, args.subject_items)) for name in subjects}
    # A subject runs in one turn, since its items share their shots.
    groups = (("quick tasks", quick, args.batch_sizes, QUICK_TURNS), ("5-shot MMLU", mmlu, args.mmlu_batch_sizes, 1))

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), tune_allocator) as other:
        # Neither side should pay for the first touch of the weights.
        warming = other.submit(ours, model, pairs_of(quick["piqa"][:2]))
        stock(loaded(*model), quick["piqa"][:2], 2)
        warming.result()
        print(f"{args.model}, {args.dtype}, {describe_hardware(args.device)}, torch {torch.__version__}\n")
        print("| workload | items | HFLM's batch size | HFLM, s | ours, s | times faster | largest gap |")
        print("| --- | --- | --- | --- | --- | --- | --- |")
        for title, workloads, sizes, turns in groups:
            rows = []
            for name, items in workloads.items():
                size, slow, fast, gap = race(model, other, items, sizes, turns)
                rows.append((len(items), slow, fast, gap))
                print(f"| `{name}` | {len(items)} | {size} | {slow:.1f} | {fast:.1f} | {slow / fast:.2f} | {gap:.1e} |")
            count, slow, fast, _ = map(sum, zip(*rows, strict=True))
            figures = f"{slow:.1f} | {fast:.1f} | **{slow / fast:.2f}** | {max(row[3] for row in rows):.1e}"
            print(f"| **{title}** | {count} | | {figures} |", flush=True)


if __name__ == "__main__":
    main()
