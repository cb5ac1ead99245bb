"""Checks that the `offline` profile's items tell working models from a broken one.

    python benchmarks/offline_items.py [--prune]

A set of items passes if at least two models of the panel are above chance on it, and a model whose first layer is
redrawn is not. An item with no choices is its own set, and "above chance" is a probability of 5% for its answer.
The default victim, SmolLM2-135M, is not on the panel: items picked for its lucky answers would understate every copy.
`--prune` removes the sets that fail from configs/written/, which changes the tasks' identities.
"""

import argparse
import csv
from statistics import fmean

import torch

from bench.data.written import item_sets, rows, table_path
from bench.models.inference.predictor import Predictor
from bench.models.loading.networks import load_codec, load_network
from bench.models.loading.source import find_model
from bench.tasks.cloze import CHOICES, WRITTEN_TASKS, answered, mark, prompted

PANEL = ("HuggingFaceTB/SmolLM2-360M", "openai-community/gpt2", "distilbert/distilgpt2", "EleutherAI/pythia-70m")
BROKEN = "distilbert/distilgpt2"
FEWEST_MODELS = 2
LIKELY = torch.tensor(0.05).log().item()


def load(model: str) -> Predictor:
    source = find_model(model)
    return Predictor(load_network(source, "cpu", "float32"), load_codec(source, chat=False))


def broken() -> Predictor:
    predictor, generator = load(BROKEN), torch.Generator().manual_seed(0)
    for weight in predictor.net.get_submodule("transformer.h.0").parameters():
        if weight.ndim == 2:
            torch.nn.init.xavier_uniform_(weight, generator=generator)
    return predictor


def above_chance(label: str, predictor: Predictor) -> dict[str, set[str]]:
    """Return each task's item sets on which the model is above chance, and print its accuracies."""
    passed, accuracies = {}, []
    for task, table in WRITTEN_TASKS.items():
        sets = item_sets(table)
        items = [prompted(task, cloze) for members in sets.values() for cloze in members]
        found = answered(predictor, items)
        accuracies.append(fmean(map(mark, items, found)))
        margins = iter(
            mark(cloze, each) - 1 / CHOICES if cloze.choices else each[cloze.answer].logprob - LIKELY
            for cloze, each in zip(items, found, strict=True)
        )
        passed[task] = {name for name, members in sets.items() if sum(next(margins) for _ in members) > 1e-9}
    print(f"| {label} | {' | '.join(f'{accuracy:.0%}' for accuracy in accuracies)} |", flush=True)
    return passed


def keep_only(table: str, sets: set[str]) -> None:
    kept = [row for row in rows(table) if row["set"] in sets]
    with table_path(table).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ["set", "context", "answer"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(kept)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prune", action="store_true")
    prune = parser.parse_args().prune
    print(f"| model | {' | '.join(WRITTEN_TASKS)} |\n{'| --- ' * (1 + len(WRITTEN_TASKS))}|")
    working = [above_chance(model, load(model)) for model in PANEL]
    guessed = above_chance(f"{BROKEN}, first layer redrawn", broken())
    for task, table in WRITTEN_TASKS.items():
        sets = set(item_sets(table))
        good = {name for name in sets if sum(name in model[task] for model in working) >= FEWEST_MODELS} - guessed[task]
        print(f"{task}: {len(good)} of {len(sets)} sets pass. Failing: {', '.join(sorted(sets - good)) or 'none'}")
        if prune:
            keep_only(table, good)


if __name__ == "__main__":
    main()
