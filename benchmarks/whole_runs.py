"""Measures the `bench` command from outside: its start, its forecasts, its scaling with the budget, and resuming.

    python benchmarks/whole_runs.py --data-dir DIR [--only start,plan,scale,resume] [--cells solid/sem,...]

The `quick` cells run one after another into one folder, each just after `bench plan` has forecast it. `scale` sets
the first of them beside a tenth of its budget, and `resume` kills it midway.
"""

import argparse
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from bench.models.hardware import describe_hardware

BENCH = str(Path(sys.executable).with_name("bench"))
CELLS = "solid/sem,solid/ft-all,darknetz/ft-closed,darknetz/sem-tuned,sap-dp/untrained"


class Measured(NamedTuple):
    seconds: float
    peak: float
    printed: bytes

    @property
    def first(self) -> Any:
        return json.loads(self.printed)[0]


def measure(*command: object) -> Measured:
    start = time.perf_counter()
    with tempfile.TemporaryFile() as printed:
        process = subprocess.Popen(list(map(str, command)), stdout=printed)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        if status:
            sys.exit(f"{command} failed.")
        printed.seek(0)
        return Measured(seconds, usage.ru_maxrss * 1024, printed.read())


def starting() -> None:
    commands = {"import torch": [sys.executable, "-c", "import torch"]}
    commands |= {f"bench {word}": [BENCH, word] for word in ("--help", "list")}
    turns = [{name: measure(*command).seconds for name, command in commands.items()} for _ in range(7)]
    medians = {name: statistics.median(turn[name] for turn in turns) for name in commands}
    for name, seconds in medians.items():
        print(f"`{name}`: {seconds:.2f} s, {seconds / medians['import torch']:.2f} of `import torch`", flush=True)


def planned_and_run(flags: list[object]) -> Measured:
    plan, run = measure(BENCH, "plan", *flags).first, measure(BENCH, "run", *flags)
    times = f"{plan['seconds']:.0f} | {run.seconds:.0f} | {plan['seconds'] / run.seconds - 1:+.0%}"
    sizes = f"{plan['memory'] / 1e9:.2f} | {run.peak / 1e9:.2f} | {plan['memory'] / run.peak - 1:+.0%}"
    print(f"| `{plan['defense']}` | `{plan['attack']}` | {times} | {sizes} |", flush=True)
    return run


def scaling(flags: list[object], whole: Measured) -> None:
    budget = whole.first["budget"]
    tenth = measure(
        BENCH, "run", *flags, "--query-tokens", budget["query_tokens"] // 10, "--flops", budget["flops"] / 10
    )
    small, large = (run.first["cost"]["seconds"] for run in (tenth, whole))
    print(f"\nTen times the budget: the attack's {small:.1f} s become {large:.1f} s, {large / small:.1f} times.")
    print(
        f"Its {tenth.peak / 1e9:.2f} GB become {whole.peak / 1e9:.2f} GB, {whole.peak / tenth.peak:.2f} times.",
        flush=True,
    )


def resuming(flags: list[object], out: Path, unbroken: Measured) -> None:
    """It is killed at the worst moment: just before its third checkpoint would be written."""
    (out / "records" / f"{unbroken.first['id']}.json").unlink()
    process, saves = subprocess.Popen([BENCH, "run", *map(str, flags)], stdout=subprocess.DEVNULL), []
    while len(saves) < 2 or time.time() < saves[1] + 0.95 * (saves[1] - saves[0]):
        if process.poll() is not None:
            sys.exit("The cell ended before its third checkpoint.")
        saves = sorted({*saves, *(file.stat().st_mtime for file in out.glob("cache/checkpoints/*/*/stage-*"))})
        time.sleep(0.2)
    process.send_signal(signal.SIGKILL)
    lost, _ = time.time() - saves[-1], process.wait()
    resumed = measure(BENCH, "run", *flags)
    records = [run.first for run in (unbroken, resumed)]
    spent = [record["cost"].pop("seconds") for record in records]
    for record in records:  # These tell of the time, or of what else the folder holds.
        del record["provenance"]["created"]
        record["metrics"].pop("delta_adr", None)
        record["warnings"] = [code for code in record["warnings"] if code != "weaker_attack_won"]
    print(f"\nSIGKILL {lost:.0f} s after a checkpoint. The record is the same: {records[0] == records[1]}.")
    print(
        f"The attack's kept time, with the replay, is {spent[1]:.0f} s against {spent[0]:.0f} s unbroken.", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--cells", default=CELLS)
    parser.add_argument("--only", default="start,plan,scale,resume")
    parser.add_argument("--keep", type=Path, help="copy the records here")
    args = parser.parse_args()

    print(f"{describe_hardware('cpu')}\n")
    if "start" in args.only:
        starting()
    with tempfile.TemporaryDirectory() as folder:
        common = ["--profile", "quick", "--data-dir", args.data_dir, "--out", folder, "--wandb", "off", "--json"]
        cells = [
            ["--defense", cell.split("/")[0], "--attack", cell.split("/")[1], *common] for cell in args.cells.split(",")
        ]
        if args.only == "start":
            return
        print("\n| defense | attack | planned, s | measured | off by | planned, GB | measured | off by |")
        print("| --- " * 8 + "|")
        runs = [planned_and_run(flags) for flags in (cells if "plan" in args.only else cells[:1])]
        if args.keep:
            shutil.copytree(Path(folder, "records"), args.keep, dirs_exist_ok=True)
        if "scale" in args.only:
            scaling(cells[0], runs[0])
        if "resume" in args.only:
            resuming(cells[0], Path(folder), runs[0])


if __name__ == "__main__":
    main()
