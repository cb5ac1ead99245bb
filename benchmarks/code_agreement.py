"""Compare the code tasks with bigcode-evaluation-harness: prompts, tests, stop words, post-processing and verdicts.

    python benchmarks/code_agreement.py --data-dir DIR [--limit N] [--wrong N]

Each reference solution is judged by both, and so is a wrong solution for N of the problems. All programs run in the
sandbox. Without `bigcode_eval` only the built-in verdicts are shown. The exit status is 1 if anything differs.
"""

import argparse
import sys
import time
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

from bench.data.folder import DataFolder, DataRow
from bench.tasks.code.problems import STOPS, CodeOptions, CodeTask, until_stop


def bigcode_task(name: str, rows: list[DataRow]) -> Any:
    """Create bigcode's task on our rows, bypassing its `tasks` package, which imports every task's dependencies."""
    package = ModuleSpec("bigcode_eval.tasks", None, is_package=True)
    package.submodule_search_locations = [f"{folder}/tasks" for folder in import_module("bigcode_eval").__path__]
    sys.modules.setdefault(package.name, module_from_spec(package))
    module = import_module(f"bigcode_eval.tasks.{name}")
    with patch("bigcode_eval.base.load_dataset", return_value={"test": rows}):
        return module.MBPP() if name == "mbpp" else module.create_task(strip_prompt=True)()


def reference(name: str, row: DataRow, prompt: str) -> str:
    return prompt + row["code"] if name == "mbpp" else row["prompt"] + row["canonical_solution"]


def wrong(name: str, row: DataRow, prompt: str) -> str:
    """Return a wrong solution: one that returns None (HumanEval), or the reference with `yield` for `return` (MBPP)."""
    return prompt + (row["code"].replace("return", "yield") if name == "mbpp" else "\n    return None\n")


def text_differences(task: CodeTask, rows: list[DataRow]) -> int:
    theirs = bigcode_task(task.name, rows)
    differences = int(tuple(theirs.stop_words) != STOPS[task.name])
    for index, problem in task.problems.items():
        completion = reference(task.name, rows[index], problem.prompt)[len(problem.prompt) :] + "\nprint(1)\nclass A"
        ours = (problem.prompt, problem.tests, problem.prompt + until_stop(completion, STOPS[task.name]))
        differences += ours != (
            theirs.get_prompt(rows[index]),
            theirs.get_reference(rows[index]),
            theirs.postprocess_generation(problem.prompt + completion, index),
        )
    return differences


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--wrong", type=int, default=50)
    arguments = parser.parse_args()
    data = DataFolder(arguments.data_dir)
    judges = [CodeOptions(), *([CodeOptions(judge="bigcode")] if find_spec("bigcode_eval") else [])]
    differences = 0
    for name in STOPS:
        rows = data.rows(f"eval/{name}", "test")
        if len(judges) > 1:
            differing = text_differences(CodeTask(name, data, None, CodeOptions()), rows)
            print(f"{name}: prompts, tests or post-processing differ on {differing} of {len(rows)}")
            differences += differing
        for solution, limit in ((reference, arguments.limit), (wrong, arguments.wrong)):
            seen = set()
            for options in judges:
                task = CodeTask(name, data, limit, options)
                began = time.perf_counter()
                programs = [solution(name, rows[index], problem.prompt) for index, problem in task.problems.items()]
                verdicts = task.judge(programs, lambda done, total: None)
                seen.add(tuple(verdicts))
                expected = solution is reference
                odd = [
                    rows[i]["task_id"] for i, passed in zip(task.problems, verdicts, strict=True) if passed != expected
                ]
                print(
                    f"{name}, {solution.__name__}, {options.judge}: {sum(verdicts)} of {len(verdicts)} pass "
                    f"in {time.perf_counter() - began:.0f} s; unexpected: {odd}",
                    flush=True,
                )
            differences += len(seen) - 1
    return int(differences > 0)


if __name__ == "__main__":
    sys.exit(main())
