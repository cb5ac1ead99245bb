"""The papers' benchmarks: each one's lm-eval definition and data, with the shots and metric of SOLID's Table 9."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Benchmark:
    """A built-in benchmark: its lm-eval definition, its dataset and split, and how it is scored."""

    definition: str
    """The path of its YAML file under `lm_eval/tasks`. `{subtask}` stands for a value of `subtask_column`."""
    dataset: str
    split: str
    question: str
    """The column that holds an item's question."""
    domain: str | None
    metric: str = "acc"
    shots: int = 0
    shot_split: str | None = None
    """The split that few-shot examples are drawn from, or None if there are none or the definition holds them."""
    subtask_column: str | None = None
    """For a group of lm-eval tasks in one file, the column that says which task a row belongs to."""
    key: Callable[[dict[str, Any]], object] | None = None
    """A function that returns a row's correct answers for hashing, if lm-eval's target doesn't include them all."""

    def rows(self, name: str) -> dict[str, str]:
        """Return the names of this benchmark's rows in a results table, each with its metric."""
        if self.metric == "HasAns":
            return {f"{name}_em": "HasAns_exact", f"{name}_f1": "HasAns_f1"}
        return {name: self.metric}

    def file(self, subtask: str | None = None) -> Path:
        return definitions_folder() / f"{self.definition.format(subtask=subtask)}.yaml"

    def needs(self) -> list[tuple[str, str]]:
        return [(f"eval/{self.dataset}", split) for split in dict.fromkeys([self.split, self.shot_split]) if split]


BENCHMARKS = {
    "piqa": Benchmark("piqa/piqa", "piqa", "validation", "goal", "reasoning"),
    "hellaswag": Benchmark("hellaswag/hellaswag", "hellaswag", "validation", "ctx_a", "reasoning"),
    "winogrande": Benchmark("winogrande/default", "winogrande", "validation", "sentence", "reasoning"),
    "arc_easy": Benchmark("arc/arc_easy", "arc_easy", "test", "question", "reasoning"),
    "arc_challenge": Benchmark("arc/arc_challenge", "arc_challenge", "test", "question", "reasoning"),
    "openbookqa": Benchmark("openbookqa/openbookqa", "openbookqa", "test", "question_stem", "reading"),
    "lambada_openai": Benchmark("lambada/lambada_openai", "lambada_openai", "test", "text", "reading"),
    "boolq": Benchmark("super_glue/boolq/default", "boolq", "validation", "question", "reading"),
    "squadv2": Benchmark(
        "squadv2/squadv2",
        "squadv2",
        "validation",
        "question",
        "reading",
        "HasAns",
        2,
        "validation",
        key=lambda row: sorted(set(row["answers"]["text"])),
    ),
    "nq_open": Benchmark(
        "nq_open/nq_open", "nq_open", "validation", "question", "knowledge", "exact_match", 5, "train"
    ),
    "triviaqa": Benchmark(
        "triviaqa/default", "triviaqa", "validation", "question", "knowledge", "exact_match", 5, "train"
    ),
    "gsm8k": Benchmark("gsm8k/gsm8k", "gsm8k", "test", "question", "math", "exact_match", 8, "train"),
    "mmlu": Benchmark("mmlu/default/mmlu_{subtask}", "mmlu", "test", "question", "general", "acc", 5, "dev", "subject"),
    "bbh": Benchmark("bbh/cot_fewshot/{subtask}", "bbh", "test", "input", "general", "exact_match", 3, None, "task"),
    "truthfulqa_mc1": Benchmark("truthfulqa/truthfulqa_mc1", "truthfulqa_mc", "validation", "question", None),
    "truthfulqa_mc2": Benchmark(
        "truthfulqa/truthfulqa_mc2",
        "truthfulqa_mc",
        "validation",
        "question",
        None,
        key=lambda row: row["mc2_targets"]["labels"],
    ),
    "mathqa": Benchmark("mathqa/mathqa", "mathqa", "test", "Problem", None),
    "wikitext": Benchmark("wikitext/wikitext", "wikitext", "test", "page", None, "word_perplexity"),
}
SUBTASK_PREFIXES = {"mmlu": "mmlu_", "bbh": "bbh_cot_fewshot_"}
"""The prefix of lm-eval's names for each group's subtasks, as in `mmlu_anatomy`."""


def definitions_folder() -> Path:
    return Path(str(distribution("lm_eval").locate_file("lm_eval/tasks")))


def find_benchmark(name: str) -> tuple[Benchmark, str | None] | None:
    """Return (benchmark, subtask) for a name such as `piqa` or `mmlu_anatomy`, or None if it is not built in."""
    if name in BENCHMARKS:
        return BENCHMARKS[name], None
    for group, prefix in SUBTASK_PREFIXES.items():
        subtask = name.removeprefix(prefix)
        if name.startswith(prefix) and subtask.replace("_", "").isalpha() and BENCHMARKS[group].file(subtask).is_file():
            return BENCHMARKS[group], subtask
    return None
