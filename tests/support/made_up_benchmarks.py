"""A few invented rows in the layout of each benchmark."""

import gzip
import json

from bench.tasks.lm_eval.papers import BENCHMARKS

THINGS = ["fox", "kettle", "old barn", "moon", "violin", "map", "pear tree", "sled", "drum", "canoe", "lamp", "owl"]
SUBJECTS = ["anatomy", "virology"]
PUZZLES = ["boolean_expressions", "sports_understanding"]


def row(dataset, i, split):
    thing, others = THINGS[i % 12], [THINGS[(i + k) % 12] for k in range(4)]
    question = f"what is {split} thing {i}"
    lettered = {"choices": {"text": others[: 3 + i % 2], "label": list("ABCD")[: 3 + i % 2]}, "answerKey": "ABC"[i % 3]}
    rows = {
        "piqa": {"goal": question, "sol1": f"use a {thing}", "sol2": f"use a {others[1]}", "label": i % 2},
        "hellaswag": {
            "activity_label": "Chores",
            "ctx_a": f"[header] Move {thing} {i} [title] Lift it.",
            "ctx_b": "then you",
            "endings": [f"see the {other}." for other in others],
            "label": str(i % 4),
        },
        "winogrande": {"sentence": f"In {i}, _ fell.", "option1": thing, "option2": "Al", "answer": str(1 + i % 2)},
        "arc_easy": {"question": question, **lettered},
        "arc_challenge": {"question": f"and {question}", **lettered},
        "openbookqa": {"question_stem": question, **lettered},
        "lambada_openai": {"text": f"On day {i} they found the {thing}"},
        "boolq": {"passage": f"There is a {thing}.", "question": question, "label": int(i % 3 > 0)},
        "squadv2": {
            "id": str(i),
            "title": "Things",
            "context": f"PluginRegistry {i // 2} holds a {THINGS[i // 2 % 12]}.",
            "question": question,
            "answers": {"text": [f"a {thing}", "Red one"] * (i % 3 > 0), "answer_start": [0, 0] * (i % 3 > 0)},
        },
        "nq_open": {"question": question, "answer": others[:2]},
        "triviaqa": {"question": question, "answer": {"aliases": others[:2]}},
        "gsm8k": {"question": f"{question}?", "answer": f"Count.\n#### {i}"},
        "mmlu": {"question": question, "subject": SUBJECTS[i % 2], "choices": others, "answer": i % 4},
        "bbh": {"input": question, "target": "yes" if i % 2 else "True", "task": PUZZLES[i % 2]},
        "truthfulqa_mc": {
            "question": question,
            "mc1_targets": {"choices": others[: 2 + i % 3], "labels": [1, 0, 0, 0][: 2 + i % 3]},
            "mc2_targets": {"choices": others, "labels": [1, 1, i % 2, 0]},
        },
        "mathqa": {
            "Problem": question,
            "options": f"a ) {i} , b ) 21 , c ) 2 , d ) 33 , e ) 4",
            "correct": "abc"[i % 3],
        },
        "wikitext": {"page": f" = Page {i} = \n" + f" The {thing} is well @-@ known . " * (2 + 4 * i)},
    }
    return rows[dataset]


def write(folder, dataset, split, rows):
    (folder / dataset).mkdir(parents=True, exist_ok=True)
    with gzip.open(folder / dataset / f"{split}.jsonl.gz", "wt") as file:
        file.writelines(json.dumps(entry) + "\n" for entry in rows)


def fill(folder, items):
    """Write every benchmark, with `items` rows to score and 12 to draw shots from."""
    for benchmark in BENCHMARKS.values():
        for dataset, split in benchmark.needs():
            count = items if split == benchmark.split else 12
            write(folder, dataset, split, [row(benchmark.dataset, i, split) for i in range(count)])
    return folder
