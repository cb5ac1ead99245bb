"""Compares `recovered` on the items of the profiles `offline` and `quick`, for the same copies.

    python benchmarks/offline_agreement.py --data-dir DIR [--model MODEL] [--make FOLDER] [COPY ...]

A copy is a folder that `bench run --save-replica` wrote. `--make` adds those of `RECIPES`, and makes any that FOLDER
lacks. The exit status is 1 if the two figures of some copy are more than 20 points apart.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import bench
from bench.metrics.ratios import above_chance, recovered, recovered_interval
from bench.metrics.scores import on_subset
from bench.tasks.task import Outcome

PROFILES = ("quick", "offline")
WIDEST_GAP = 0.2
RECIPES = {
    "useless": ("layers:layers=0", "untrained"),
    "middling": ("darknetz", "untrained"),
    "good": ("layers:layers=0", "table"),
}
"""Each copy's defense and attack. They are made under `offline`."""


def make(folder: Path, model: str, out: Path) -> list[Path]:
    for name, (defense, attack) in RECIPES.items():
        if not (folder / name).exists():
            settings = {"profile": "offline", "model": model, "limit": 2, "fidelity_tokens": 128}
            bench.run(defense, attack, out=out, save_replica=folder / name, **settings)
    return [folder / name for name in RECIPES]


def outcomes(model: str | Path, **settings: Any) -> dict[str, Outcome]:
    tasks = bench.evaluate(model=str(model), **settings)
    return {row: outcome for rows in tasks.values() for row, outcome in rows.items()}


def compared(copy: Path, victim: dict[str, Outcome], **settings: Any) -> tuple[float, str]:
    """Score a copy on the tasks that count, and return its `recovered` and a table cell with its interval."""
    counted = {row: known for row, known in victim.items() if above_chance(known.score, known.chance, known.n)}
    found = outcomes(copy, tasks=list(counted), limit=max(known.n for known in victim.values()), **settings)
    print(copy.name, accuracies(found), file=sys.stderr)
    _, rows = on_subset(counted, found)
    share, interval = recovered(rows), recovered_interval(rows)
    if share is None or interval is None:
        sys.exit(f"The model is too near chance under {settings['profile']} to compare copies of it.")
    return share, f"{share:.0%} [{100 * interval[0]:.0f}, {100 * interval[1]:.0f}]"


def accuracies(found: dict[str, Outcome]) -> str:
    return ", ".join(f"{row} {outcome.score:.0%}" for row, outcome in found.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("copies", nargs="*", type=Path)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--make", type=Path)
    parser.add_argument("--out", type=Path, default=Path("results"))
    given = parser.parse_args()
    copies = given.copies + (make(given.make, given.model, given.out) if given.make else [])
    if not copies:
        parser.error("give a copy's folder, or --make")

    places = {"data_dir": given.data_dir, "out": given.out}
    victims = {profile: outcomes(given.model, profile=profile, **places) for profile in PROFILES}
    for victim in victims.values():
        print(given.model, accuracies(victim), file=sys.stderr)
    print("| copy | `quick` | `offline` | gap |\n| --- | --- | --- | --- |")
    gaps = []
    for copy in copies:
        (real, quick), (written, offline) = (compared(copy, victims[p], profile=p, **places) for p in PROFILES)
        gaps.append(written - real)
        print(f"| {copy.name} | {quick} | {offline} | {100 * gaps[-1]:+.0f} |", flush=True)
    sys.exit(int(max(map(abs, gaps)) > WIDEST_GAP))


if __name__ == "__main__":
    main()
