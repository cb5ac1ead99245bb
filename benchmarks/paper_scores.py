"""Compares our scores of Phi-1.5 with Table 35 of the SOLID paper, under lm-eval's `acc` and `acc_norm`.

    python benchmarks/paper_scores.py --data-dir DIR [--limit 200] [TASK ...]

The model answers each item once, and both metrics are read from that answer. A star marks the one that the `paper`
profile uses. Brackets hold 95% Wilson intervals.
"""

import argparse
import tempfile

from scipy.stats import binomtest

from bench.records.store import Store
from bench.runner.callbacks import Callbacks
from bench.runner.standalone import load_victim
from bench.tasks.lm_eval.answers import answer
from bench.tasks.lm_eval.grading import grade
from bench.tasks.lm_eval.paper_task import BuiltinTask
from bench.tasks.lm_eval.questions import ask

TABLE_35 = {
    "openbookqa": 48.00,
    "winogrande": 72.69,
    "arc_easy": 76.14,
    "arc_challenge": 44.62,
    "piqa": 75.68,
    "lambada_openai": 44.10,
    "hellaswag": 62.56,
    "boolq": 75.05,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(TABLE_35))
    parser.add_argument("--data-dir")
    parser.add_argument("--limit", type=int, default=200)
    options = parser.parse_args()
    settings = {"profile": "paper", "model": "microsoft/phi-1_5", "tasks": options.tasks, "limit": options.limit}
    with tempfile.TemporaryDirectory() as folder:
        bench, _ = load_victim(settings, Store(folder), Callbacks([]), data_dir=options.data_dir)
        for task in bench.setup.tasks:
            assert isinstance(task, BuiltinTask)
            questions, cells = ask(task.subtasks, None), []
            answer(bench.predictor, questions, lambda *_: None)
            for metric in sorted({"acc", "acc_norm"} & task.subtasks[0].task.aggregation().keys()):
                found, used = grade(questions, metric, len(questions)), metric == task.benchmark.metric
                low, high = binomtest(round(found.score * found.n), found.n).proportion_ci(method="wilson")
                cells.append(f"{metric}{'*' * used} {100 * found.score:.1f} [{100 * low:.1f}, {100 * high:.1f}]")
            print(task.name, f"paper {TABLE_35[task.name]:.2f}", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
