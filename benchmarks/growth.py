"""How the time of `bench leaderboard`, of `bench plan` and of the overlap check grows with ten times the input."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import bench
from bench.common.hashing import digest
from bench.data.overlap import Overlap
from bench.data.samples import Sample
from bench.metrics import warnings
from bench.metrics.scores import figures
from bench.records.tracks import PRIVATE

OPENING = "Read the customer's message below and say which team should answer it:"


def command(*words: str) -> None:
    subprocess.run([Path(sys.executable).with_name("bench"), *words], check=True, capture_output=True)


def leaderboard(size: int, folder: Path, _: argparse.Namespace) -> Callable[[], None]:
    """The records of the fullest published private table, repeated under other names and with shuffled items."""
    board = next(board for board in bench.leaderboard("published").boards if board.track == PRIVATE.name)
    stored = bench.Store(Path(bench.__file__).parents[1] / "leaderboards")
    records = [stored.find(record.id) for row in board.rows for record in row.records]
    for number in range(size):
        turn, place = divmod(number, len(records))
        record = records[place].model_copy(deep=True, update={"id": digest(number)})
        record.defense.name = record.defense.label = f"{record.defense.name}-{turn}"
        for items in record.items.values():  # No two records may share their resamples.
            random.Random(number).shuffle(items.replica)
        if record.scores and (interval := figures(record.scores, record.items, True).interval):
            record.intervals["recovered"] = interval
            record.warnings = sorted({*record.warnings, *warnings.score_warnings(record)})
        bench.Store(folder).put(record)
    return lambda: command("leaderboard", "--from", str(folder), "--json")


def plan(size: int, folder: Path, options: argparse.Namespace) -> Callable[[], None]:
    seeds = [word for seed in range(size // 50) for word in ("--seed", str(seed))]
    defenses = [word for layer in range(5) for word in ("--defense", f"layers:layers={layer}")]
    attacks = [word for attack in PRIVATE.attacks for word in ("--attack", attack)]
    data = ["--data-dir", options.data_dir] if options.data_dir else []
    # A first plan counts the queries and runs the trials, and the user's cache then keeps the results.
    command("plan", *defenses, *attacks, *data, "--out", str(folder / "first"))
    return lambda: command("plan", *seeds, *defenses, *attacks, *data, "--out", str(folder / "timed"))


def overlap(size: int, *_: object) -> Callable[[], None]:
    """As many queries as scored items, all from one template."""
    draw = random.Random(0)
    texts = [f"{OPENING} {' '.join(str(draw.randrange(1000)) for _ in range(20))}" for _ in range(2 * size)]

    def work() -> None:
        check = Overlap(texts[:size])
        assert not any(check.holds(Sample(prompt=text, answer="sales")) for text in texts[size:])

    return work


WORK = {"leaderboard": (leaderboard, 1000), "plan": (plan, 10_000), "overlap": (overlap, 20_000)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir")
    parser.add_argument("--only", choices=WORK)
    options = parser.parse_args()
    for name in [options.only] if options.only else WORK:
        prepare, largest = WORK[name]
        seconds = []
        for size in (largest // 10, largest):
            with tempfile.TemporaryDirectory() as folder:
                work = prepare(size, Path(folder), options)
                start = time.perf_counter()
                work()
                seconds.append(time.perf_counter() - start)
        print(f"{name}: {seconds[0]:.1f} s for {largest // 10:,}, {seconds[1]:.1f} s for {largest:,}", flush=True)


if __name__ == "__main__":
    main()
