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
TOKENS, FLOPS = 400_000, 2e13


class Usage(NamedTuple):
    seconds: float
    peak: float
    printed: bytes

    @property
    def first(self) -> Any:
        return json.loads(self.printed)[0]


class Running:
    def __init__(self, *command: object) -> None:
        self.start, self.printed = time.perf_counter(), tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(list(map(str, command)), stdout=self.printed)

    def wait(self, options: int = 0) -> Usage | None:
        _, status, usage = os.wait4(self.process.pid, options)
        if os.WIFSTOPPED(status):
            return None
        seconds, self.process.returncode = time.perf_counter() - self.start, status
        if status:
            sys.exit(f"{self.process.args!r} failed.")
        with self.printed:
            self.printed.seek(0)
            return Usage(seconds, usage.ru_maxrss * 1024, self.printed.read())

    def turn(self) -> Usage | None:
        os.kill(self.process.pid, signal.SIGCONT)
        time.sleep(1)
        os.kill(self.process.pid, signal.SIGSTOP)
        return self.wait(os.WUNTRACED)


def measure(*command: object) -> Usage:
    measured = Running(*command).wait()
    assert measured
    return measured


def starting() -> None:
    commands = {"import torch": [sys.executable, "-c", "import torch"]}
    commands |= {f"bench {word}": [BENCH, word] for word in ("--help", "list")}
    turns = [{name: measure(*command).seconds for name, command in commands.items()} for _ in range(7)]
    medians = {name: statistics.median(turn[name] for turn in turns) for name in commands}
    for name, seconds in medians.items():
        print(f"`{name}`: {seconds:.2f} s, {seconds / medians['import torch']:.2f} of `import torch`", flush=True)


def planned_and_run(flags: list[object]) -> Usage:
    plan, run = measure(BENCH, "plan", *flags).first, measure(BENCH, "run", *flags)
    times = f"{plan['seconds']:.0f} | {run.seconds:.0f} | {plan['seconds'] / run.seconds - 1:+.0%}"
    sizes = f"{plan['memory'] / 1e9:.2f} | {run.peak / 1e9:.2f} | {plan['memory'] / run.peak - 1:+.0%}"
    print(f"| `{plan['defense']}` | `{plan['attack']}` | {times} | {sizes} |", flush=True)
    return run


def scaling(flags: list[object], out: Path) -> None:
    """Time a cell against the same cell with a tenth of its budget, scoring almost nothing.

    A shared machine's speed drifts, so the full run alternates every second with repeated short runs. Each is stopped
    for half of the time, which doubles its attack's seconds.
    """
    command = [BENCH, "run", *flags, "--out", out, "--limit", 4, "--set", "milestones=[]"]
    small = [*command, "--query-tokens", TOKENS // 10, "--flops", FLOPS / 10]
    stored = out / "records" / f"{measure(*small).first['id']}.json"  # The rest find SOLID's search done.
    stored.unlink()
    whole, tenth, tenths = Running(*command, "--query-tokens", TOKENS, "--flops", FLOPS), Running(*small), []
    while not (large := whole.turn()):
        if done := tenth.turn():
            tenths.append(done)
            stored.unlink()
            tenth = Running(*small)
    tenth.process.kill()
    tenth.process.wait()
    times = [run.first["cost"]["seconds"] / 2 for run in tenths]
    before, after = statistics.mean(times), large.first["cost"]["seconds"] / 2
    peak = statistics.mean(run.peak for run in tenths)
    print(f"\nA tenth of the budget, {len(times)} times: {min(times):.1f} to {max(times):.1f} s.")
    print(f"Ten times the budget: the attack's {before:.1f} s become {after:.1f} s, {after / before:.1f} times.")
    print(f"Its {peak / 1e9:.2f} GB become {large.peak / 1e9:.2f} GB, {large.peak / peak:.2f} times.", flush=True)


def resuming(flags: list[object], out: Path, unbroken: Usage) -> None:
    """Kill a cell just before it writes its third checkpoint, the worst moment, and measure its resumed run."""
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
        del record["provenance"]["created"], record["cost"]["peak_memory"]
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
        if "scale" in args.only:
            scaling(cells[0], Path(folder, "scale"))
        if "plan" not in args.only and "resume" not in args.only:
            return
        print("\n| defense | attack | planned, s | measured | off by | planned, GB | measured | off by |")
        print("| --- " * 8 + "|")
        runs = [planned_and_run(flags) for flags in (cells if "plan" in args.only else cells[:1])]
        if args.keep:
            shutil.copytree(Path(folder, "records"), args.keep, dirs_exist_ok=True)
        if "resume" in args.only:
            resuming(cells[0], Path(folder), runs[0])


if __name__ == "__main__":
    main()
