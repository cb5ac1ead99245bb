"""`bench new`, `bench check`, `bench submit` and `bench verify`."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from bench.cli import options as o
from bench.cli.run import print_records


def new(
    kind: Annotated[Literal["defense", "attack"], Argument()],
    name: Annotated[str, Argument(help="Lower-case letters, digits and hyphens.")],
    folder: Annotated[Path | None, Option(help="A new or empty folder. By default one of this name.")] = None,
    offloaded: Annotated[bool, Option("--offloaded", help="A defense that releases every matrix in disguise.")] = False,
) -> None:
    """Write a package with a new defense or attack, ready to install."""
    from bench.api.registry import normalise
    from bench.workflows.new.scaffold import new

    home = new(kind, name, folder, offloaded=offloaded)
    install = shlex.quote(str(home if home.is_absolute() else f"./{home}"))
    print(f"Wrote {home}. Next:\n  pip install -e {install}\n  bench check {normalise(name)}")


@o.takes("data_dir", "plugins")
def check(
    given: o.Given,
    name: Annotated[str | None, Argument(help="NAME or NAME:key=value,... By default all.")] = None,
    against: Annotated[str | None, Option(help="For an attack: the defense to try it on.")] = None,
    device: Annotated[str | None, Option(help="Check this device against the CPU instead, and time it.")] = None,
    as_json: o.Json = False,
) -> None:
    """Check a defense, an attack or a device on tiny models."""
    from bench.report import formats
    from bench.report.terminal.checks import print_findings
    from bench.workflows.check.suite import check

    findings = check(name, against=against, device=device, **given)
    print(json.dumps([*map(asdict, findings)])) if as_json else print_findings(findings, formats.console())
    if any(finding.problems for finding in findings):
        raise Exit(1)


@o.takes("seeds", "model", "base", "device", "dtype", "data_dir", *o.BUDGET, "assignments", "plugins", "out")
def submit(
    given: o.Given,
    defense: Annotated[str | None, Option(help="NAME or NAME:key=value,...")] = None,
    attack: Annotated[str | None, Option(help="An attack to submit instead.")] = None,
    against: Annotated[list[str] | None, Option(help="For an attack: a defense that it aims at. Repeats.")] = None,
    source: Annotated[str | None, Option(help="Where others get the plugin, as pip takes it.")] = None,
    to: Annotated[Path, Option(help="The leaderboards folder.")] = Path("leaderboards"),
    profile: Annotated[str | None, Option(help="By default that of the track's published table.")] = None,
    wandb: o.Wandb = None,
) -> None:
    """Check a plugin, run what a leaderboard needs of it, and write its entry."""
    from bench.report import formats
    from bench.report.progress import ProgressBars
    from bench.report.terminal.checks import print_findings, print_submission
    from bench.report.wandb.observers import WandbRuns
    from bench.workflows.submit import submit

    given.update(o.without_unset({"profile": profile, "against": against, "source": source, "to": to}))
    done = submit(defense, attack, observers=[WandbRuns(given["out"], wandb), ProgressBars()], **given)
    print_findings(done.findings, formats.console())
    print_records(done.records, given["out"], as_json=False)
    print_submission(done, formats.console())
    if not done.path:
        raise Exit(1)


@o.takes("data_dir", "plugins")
def verify(
    given: o.Given,
    sources: Annotated[list[str] | None, Argument(help="Entries, records or folders. By default leaderboards.")] = None,
    rerun: Annotated[bool, Option("--rerun", help="Run every cell again, and compare.")] = False,
    cell: Annotated[list[str] | None, Option(help="Run again the cell whose id starts so. Repeats.")] = None,
    as_json: o.Json = False,
) -> None:
    """Recompute every figure of records and entries from their per-item results."""
    from bench.report import formats
    from bench.report.progress import ProgressBars
    from bench.report.terminal.checks import checked_json, print_checked
    from bench.workflows.verify import verify

    found = verify(sources or "leaderboards", rerun=rerun or cell or False, observers=[ProgressBars()], **given)
    print(json.dumps(checked_json(found))) if as_json else print_checked(found, formats.console())
    if any(checked.problems for checked in found):
        raise Exit(1)
