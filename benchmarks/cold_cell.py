"""Times `bench run --defense solid --attack sem`, with nothing cached, beside the same command at an earlier commit.

    python benchmarks/cold_cell.py --data-dir DIR [--against COMMIT]

The earlier commit runs on the packages that are installed now. The two take turns of a second on the cores.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from whole_runs import BENCH, Running, Usage

from bench.models.hardware import describe_hardware

ROOT = Path(__file__).parents[1]
NOW = "this tree"


def install(commit: str, folder: Path) -> Path:
    source, site = folder / "source", folder / "site"
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, source], check=True)
    subprocess.run(["git", "-C", source, "checkout", "--quiet", commit], check=True)
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return site


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--against", default="9fc3bde")
    args = parser.parse_args()

    seconds: Counter[str] = Counter()
    done: dict[str, Usage] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = ["--defense", "solid", "--attack", "sem", "--data-dir", args.data_dir, "--wandb", "off", "--json"]
        paths = {args.against: install(args.against, folder), NOW: ""}
        running: dict[str, Running] = {}
        while len(done) < len(paths):
            for side in [side for side in paths if side not in done]:
                start = time.perf_counter()
                if side not in running:
                    environment = [f"PYTHONPATH={paths[side]}", f"BENCH_CACHE_DIR={folder / side / 'cache'}"]
                    running[side] = Running("env", *environment, BENCH, "run", *flags, "--out", folder / side / "out")
                if usage := running[side].turn():
                    done[side] = usage
                seconds[side] += time.perf_counter() - start

    print(f"{describe_hardware('cpu')}\n\n| code | seconds | items | FLOPs | steps | `recovered` |\n{'| --- ' * 6}|")
    for side in paths:
        record = done[side].first
        items, cost = sum(score["n"] for score in record["scores"].values()), record["cost"]
        figures = f"{items} | {cost['flops']:.3g} | {cost['steps']} | {record['metrics']['recovered']:.1%}"
        print(f"| {side} | {seconds[side]:.0f} | {figures} |")
    print(f"\nThis tree is {seconds[args.against] / seconds[NOW]:.2f} times as fast.")


if __name__ == "__main__":
    main()
