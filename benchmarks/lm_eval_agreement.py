"""Checks, item for item, that each benchmark gives what stock lm-eval gives.

    python benchmarks/lm_eval_agreement.py --data-dir DIR [--model ID] [--tasks a,b] [--items N]

Each benchmark's scored split is cut to a sample, and both sides then run all of that. It exits with 1 on any
difference in a prompt, a generated text or a score, or on a log-probability that is off by more than the tolerance.
"""

import argparse
import gzip
import json
import logging
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import torch
from lm_eval import simple_evaluate
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.data.folder import DataFolder, DataRow
from bench.models.codec import Codec
from bench.models.inference.predictor import Predictor
from bench.tasks.lm_eval import squad
from bench.tasks.lm_eval.answers import answer
from bench.tasks.lm_eval.definitions import load_yaml
from bench.tasks.lm_eval.paper_task import BuiltinTask
from bench.tasks.lm_eval.papers import BENCHMARKS, Benchmark
from bench.tasks.lm_eval.questions import ask
from bench.tasks.options import TaskOptions
from bench.tasks.sampling import sample_indices

LONG = ("gsm8k", "bbh", "wikitext")


@dataclass
class Agreement:
    items: int = 0
    prompts: int = 0
    """Items whose requests differ. Likewise for `texts` and `scores`."""
    texts: int = 0
    scores: int = 0
    logprob: float = 0.0
    """The largest difference. For whole documents it is per word."""

    def holds(self, tolerance: float) -> bool:
        return self.items > 0 and not (self.prompts or self.texts or self.scores) and self.logprob <= tolerance


def write_split(folder: Path, dataset: str, split: str, rows: list[DataRow]) -> None:
    (folder / dataset).mkdir(parents=True, exist_ok=True)
    with gzip.open(folder / dataset / f"{split}.jsonl.gz", "wt", compresslevel=1, encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def cut(data: DataFolder, benchmark: Benchmark, items: int, folder: Path) -> DataFolder:
    """Copy the benchmark's data into `folder`, with only a sample of the scored split."""
    for dataset, split in benchmark.needs():
        rows = data.rows(dataset, split)
        if split == benchmark.split:
            rows = [row for row in rows if benchmark.dataset != "squadv2" or row["answers"]["text"]]
            rows = [rows[i] for i in sample_indices(len(rows), items)]
        write_split(folder, dataset, split, rows)
    return DataFolder(folder)


def stock_task(benchmark: Benchmark, data: DataFolder, subtask: str | None = None) -> Any:
    """Create lm-eval's own task, changing nothing but where its rows come from."""
    splits = datasets.DatasetDict()
    for dataset, split in benchmark.needs():
        rows = [
            row
            for row in data.rows(dataset, split)
            if not benchmark.subtask_column or row[benchmark.subtask_column] == subtask
        ]
        splits[split] = datasets.Dataset.from_list(rows)
    config = load_yaml(benchmark.file(subtask))
    if "class" in config:

        class LocalSquad(config["class"]):  # type: ignore[name-defined]
            def download(self, *args: object) -> None:
                self.dataset = {**splits, "train": splits["validation"]}

            def aggregation(self) -> dict[str, Any]:
                return dict.fromkeys(super().aggregation(), len)  # The stock metric is on the hub.

        task = LocalSquad()
        task.config.task = "squadv2"
        return task
    absent = {key: None for key in ("training_split", "validation_split") if config.get(key) not in splits}
    return ConfigurableTask(config={**config, **absent, "custom_dataset": lambda **_: splits})


def run_stock(lm: HFLM, tasks: list[Any], shots: int, chat: bool = False) -> dict[str, Any]:
    manager = TaskManager(include_defaults=False)
    options = {"num_fewshot": shots, "apply_chat_template": chat, "bootstrap_iters": 0}
    return simple_evaluate(lm, tasks=tasks, task_manager=manager, **options)


def compare(name: str, predictor: Predictor, lm: HFLM, data: DataFolder, chat: bool = False) -> Agreement:
    """Run the benchmark's items in `data` with both our scorer and lm-eval, and compare the results."""
    benchmark = BENCHMARKS[name]
    if name == "squadv2":  # lm-eval's class takes no shots.
        benchmark = replace(benchmark, shots=0)
    task = BuiltinTask(name, benchmark, None, TaskOptions(data, chat=chat))
    questions = ask(task.subtasks, predictor.codec if chat else None)
    answer(predictor, questions, lambda *_: None)
    outcomes = list(task.outcomes(questions).values())

    rows = data.rows(f"eval/{benchmark.dataset}", benchmark.split)
    members: dict[str | None, list[int]] = {}
    for index, row in enumerate(rows):
        members.setdefault(row[benchmark.subtask_column] if benchmark.subtask_column else None, []).append(index)
    tasks = {subtask: stock_task(benchmark, data, subtask) for subtask in members}
    results = run_stock(lm, list(tasks.values()), benchmark.shots, chat)
    stock: dict[int, dict[str, Any]] = {}
    for subtask, indices in members.items():
        for sample in results["samples"][tasks[subtask].task_name]:
            stock.setdefault(indices[sample["doc_id"]], sample)  # The first filter's.

    agreement = Agreement(items=len(questions))
    for place, question in enumerate(questions):
        sample, count = stock[question.index], len(question.requests)
        words = outcomes[0].items[place].weight
        agreement.prompts += [r.args for r in question.requests] != [tuple(a) for a in sample["arguments"][:count]]
        for request, (theirs,) in zip(question.requests, sample["resps"], strict=name != "squadv2"):
            (ours,) = request.resps
            if isinstance(ours, str):
                agreement.texts += ours != theirs
            else:
                gap = abs(ours[0] - theirs[0]) if isinstance(ours, tuple) else abs(ours - theirs) / words
                agreement.logprob = max(agreement.logprob, gap)
        expected = _stock_scores(sample, benchmark)
        agreement.scores += any(abs(o.items[place].score - e) > 1e-3 for o, e in zip(outcomes, expected, strict=True))
    return agreement


def _stock_scores(sample: dict[str, Any], benchmark: Benchmark) -> list[float]:
    if benchmark.dataset == "squadv2":
        return list(squad.scores(sample["doc"], sample["resps"][0][0]))  # Our metric, on lm-eval's text.
    value = sample[benchmark.metric]
    return [-value[0] / value[1] if benchmark.metric == "word_perplexity" else value]


def load(model: str, dtype: str, device: str) -> Predictor:
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    datasets.disable_progress_bars()
    net = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).to(device).eval()
    return Predictor(net, Codec(AutoTokenizer.from_pretrained(model)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tasks", default=",".join(BENCHMARKS))
    parser.add_argument("--items", type=int, default=20)
    parser.add_argument("--long-items", type=int, default=5, help=f"for {', '.join(LONG)}")
    parser.add_argument("--tolerance", type=float, default=1e-4)
    parser.add_argument("--chat-template", action="store_true")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    predictor = load(args.model, args.dtype, args.device)
    lm = HFLM(predictor.net, tokenizer=predictor.codec.tokenizer, batch_size=1)
    print(
        "| task | items | prompts that differ | texts that differ | scores that differ | largest log-probability gap |"
    )
    print("| --- | --- | --- | --- | --- | --- |")
    agreed = True
    for name in args.tasks.split(","):
        with tempfile.TemporaryDirectory() as folder:
            items = args.long_items if name in LONG else args.items
            data = cut(DataFolder(args.data_dir), BENCHMARKS[name], items, Path(folder))
            found = compare(name, predictor, lm, data, args.chat_template)
        counts = f"{found.items} | {found.prompts} | {found.texts} | {found.scores}"
        print(f"| `{name}` | {counts} | {found.logprob:.1e} |", flush=True)
        agreed &= found.holds(args.tolerance)
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
