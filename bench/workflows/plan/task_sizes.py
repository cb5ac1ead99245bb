"""How much work an item of each benchmark is.

The papers' tasks (on 100 items) and the `offline` profile's were counted with SmolLM2's tokenizer. What a model writes,
and the others, are guesses.
"""

from typing import NamedTuple

from bench.data.datasets import DATASETS
from bench.tasks.registry import needs


class TaskSize(NamedTuple):
    tokens: float
    """Those that no other item shares."""
    read: float
    """Positions at which the head runs."""
    context: float
    written: float = 0
    items: int = 1000


SIZES = {
    "piqa": TaskSize(49, 40, 36),
    "hellaswag": TaskSize(166, 120, 81),
    "winogrande": TaskSize(27, 12, 21),
    "arc_easy": TaskSize(37, 12, 32),
    "arc_challenge": TaskSize(43, 18, 34),
    "openbookqa": TaskSize(19, 8, 15),
    "lambada_openai": TaskSize(80, 1, 81),
    "boolq": TaskSize(145, 1, 150),
    "squadv2": TaskSize(595, 1, 617, 10),
    "nq_open": TaskSize(123, 1, 134, 10),
    "triviaqa": TaskSize(162, 1, 166, 10),
    "gsm8k": TaskSize(1603, 1, 1611, 200),
    "mmlu": TaskSize(348, 1, 801),
    "bbh": TaskSize(275, 1, 924, 250),
    "truthfulqa_mc1": TaskSize(51, 35, 198),
    "truthfulqa_mc2": TaskSize(64, 48, 198),
    "mathqa": TaskSize(54, 11, 52),
    "wikitext": TaskSize(5000, 5000, 2048),
    "humaneval": TaskSize(150, 1, 150, 200),
    "mbpp": TaskSize(100, 1, 100, 150),
    "offline_facts": TaskSize(9, 1, 10, items=66),
    "offline_science": TaskSize(13, 3, 16, items=112),
    "offline_causes": TaskSize(18, 9, 13, items=92),
    "offline_stories": TaskSize(30, 10, 25, items=72),
    "offline_last_word": TaskSize(36, 1, 37, items=76),
}
OTHER = TaskSize(50, 10, 50)


def size_of(task: str) -> TaskSize:
    size = SIZES.get(task) or SIZES.get(task.partition("_")[0], OTHER)
    if task in SIZES and needs(task):
        dataset, split = needs(task)[0]
        return size._replace(items=DATASETS[dataset].splits[split] or size.items)
    return size
