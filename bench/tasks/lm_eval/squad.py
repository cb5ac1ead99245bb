"""Defines SQuADv2's HasAns metrics. lm-eval's own class takes no few-shot examples, and downloads its metric."""

import re
import string
from collections import Counter
from functools import partial
from typing import Any

from bench.data.folder import DataRow


def definition(stock: Any) -> dict[str, Any]:
    """Return a SQuADv2 task config with the same prompt and stop string as `stock`, which is lm-eval's class."""
    metrics = ("HasAns_exact", "HasAns_f1")
    return {
        "task": "squadv2",
        "output_type": "generate_until",
        "test_split": "validation",
        "fewshot_split": "validation",
        "doc_to_text": partial(stock.doc_to_text, None),
        "doc_to_target": partial(stock.doc_to_target, None),
        "target_delimiter": " ",
        "fewshot_config": {"doc_to_target": lambda doc: stock.doc_to_target(None, doc).removeprefix(" ")},
        "generation_kwargs": {"until": ["\n"]},
        "process_results": lambda doc, results: dict(zip(metrics, scores(doc, results[0]), strict=True)),
        "metric_list": [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in metrics],
        # A shot about the item's own passage could give its answer away.
        "metadata": {"shots_differ_in": "context"},
    }


def scores(doc: DataRow, prediction: str) -> tuple[float, float]:
    """Return a prediction's exact match and word-level F1, each against the reference answer that it matches best."""
    said = _words(prediction)
    answers = [words for text in doc["answers"]["text"] if (words := _words(text))] or [[]]
    return float(said in answers), max(_f1(said, answer) for answer in answers)


def _words(text: str) -> list[str]:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(?:an?|the)\b", " ", bare).split()


def _f1(said: list[str], answer: list[str]) -> float:
    if said == answer:
        return 1.0
    return 2 * (Counter(said) & Counter(answer)).total() / (len(said) + len(answer))
