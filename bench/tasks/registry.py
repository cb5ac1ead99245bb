"""Finds a task by its name. For the built-in tasks this imports neither torch nor lm-eval."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from bench.tasks import mt_bench
from bench.tasks.cloze import OFFLINE_TASKS, OfflineTask
from bench.tasks.code.problems import PROBLEMS, CodeTask
from bench.tasks.domains import DOMAIN_TASKS, DomainTask
from bench.tasks.lm_eval.paper_task import BuiltinTask
from bench.tasks.lm_eval.papers import BENCHMARKS, find_benchmark
from bench.tasks.options import TaskOptions
from bench.tasks.task import Task
from bench.tasks.user_data import UserDataTask

__all__ = ["NAMES", "TaskOptions", "needs", "open_eval_data", "open_task"]

_FACTORIES: dict[str, Callable[[str, TaskOptions], Task]] = {
    **dict.fromkeys(PROBLEMS, lambda name, options: CodeTask(name, options.data, options.limit, options.code)),
    **dict.fromkeys(OFFLINE_TASKS, OfflineTask),
    **dict.fromkeys(DOMAIN_TASKS, DomainTask),
    mt_bench.NAME: lambda _, options: mt_bench.MTBench(options),
}
"""A function that creates each built-in task that lm-eval doesn't define."""
NAMES = (*BENCHMARKS, *_FACTORIES)
"""The names of all built-in tasks."""


def open_task(name: str, options: TaskOptions) -> Task:
    """Create a task from a built-in name, the name of an lm-eval task, group or tag, or a YAML file's path."""
    if name in _FACTORIES:
        return _FACTORIES[name](name, options)
    if found := find_benchmark(name):
        benchmark, subtask = found
        if name in options.acc_norm:
            benchmark = replace(benchmark, metric="acc_norm")
        return BuiltinTask(name, benchmark, subtask, options)

    from bench.tasks.lm_eval.any_task import ExternalTask

    return ExternalTask(name, options, NAMES)


def open_eval_data(path: Path, options: TaskOptions) -> Task:
    """Create the task `eval-data`, which scores the items in the user's own file."""
    return UserDataTask(path, options)


def needs(name: str) -> list[tuple[str, str]]:
    """Return the (dataset, split) pairs that a task reads from the data folder."""
    if name in PROBLEMS:
        return [(f"eval/{name}", "test")]
    if name in DOMAIN_TASKS:
        return [DOMAIN_TASKS[name].dataset]
    if name == mt_bench.NAME:
        return [(mt_bench.DATASET, split) for split in mt_bench.SPLITS]
    found = find_benchmark(name)
    return found[0].needs() if found else []
