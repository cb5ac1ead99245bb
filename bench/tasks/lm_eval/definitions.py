"""Builds lm-eval's task objects from its own definitions."""

import logging
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import datasets
import numpy as np
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._yaml_loader import load_yaml
from lm_eval.utils import env as templates

from bench.common.errors import InputError
from bench.data.folder import DataRow
from bench.tasks.lm_eval import squad
from bench.tasks.lm_eval.papers import Benchmark

# lm-eval compiles a template at every use, which is most of the time that it takes to write a prompt.
templates.from_string = lru_cache(maxsize=256)(templates.from_string)


@contextmanager
def quiet_and_seeded() -> Iterator[None]:
    """Within the block, silence lm-eval's logging and set its default seeds. The global generators are restored after.

    Some tasks shuffle their choices with the global generators.
    """
    logger = logging.getLogger("lm_eval")
    level, bars = logger.level, datasets.is_progress_bar_enabled()
    python_state, numpy_state = random.getstate(), np.random.get_state()
    logger.setLevel(logging.ERROR)
    datasets.disable_progress_bars()
    random.seed(0)
    np.random.seed(1234)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        logger.setLevel(level)
        if bars:
            datasets.enable_progress_bars()


def with_rows(config: dict[str, Any], splits: dict[str, list[DataRow]]) -> dict[str, Any]:
    """Return a task config that uses `splits` as its dataset, and names no absent training or validation split."""
    data = datasets.DatasetDict({split: datasets.Dataset.from_list(rows) for split, rows in splits.items()})
    absent = {key: None for key in ("training_split", "validation_split") if config.get(key) not in splits}
    return {**config, **absent, "custom_dataset": lambda **_: data}


def build_task(
    benchmark: Benchmark, subtask: str | None, rows: list[DataRow], shots: list[DataRow]
) -> ConfigurableTask:
    """Build lm-eval's task for a benchmark, with `rows` as its items and `shots` as its pool of few-shot examples."""
    if not benchmark.file(subtask).is_file():
        raise InputError(
            f"eval/{benchmark.dataset} has rows whose {benchmark.subtask_column} is {subtask!r}, "
            "which lm-eval doesn't define. Delete its files and run `bench data --download`."
        )
    with quiet_and_seeded():
        config = load_yaml(benchmark.file(subtask))
        config.pop("tag", None)
        if benchmark.dataset == "squadv2":
            config = squad.definition(config["class"])
        if config["task"] == "truthfulqa_mc2":
            config["process_results"] = partial(_without_underflow, config["process_results"])
        splits = {benchmark.split: rows}
        if benchmark.shot_split:
            splits.setdefault(benchmark.shot_split, shots)
        return ConfigurableTask(config={**with_rows(config, splits), "num_fewshot": benchmark.shots})


def _without_underflow(process: Any, doc: DataRow, results: list[tuple[float, bool]]) -> Any:
    """Call TruthfulQA MC2's `process` with the largest log-probability shifted to 0, to avoid underflow."""
    best = max(logprob for logprob, _ in results)
    return process(doc, [(logprob - best, greedy) for logprob, greedy in results])
