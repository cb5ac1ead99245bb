"""`bench leaderboard` and `bench sync`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from bench.cli import options as o
from bench.common.files import DEFAULT_RESULTS

_FILTERS = "Filters"


def leaderboard(
    sources: Annotated[
        list[str] | None,
        Option("--from", help="A results folder, an entry, `published`, or wandb:ENTITY/PROJECT. Repeats."),
    ] = None,
    model: Annotated[list[str] | None, Option(help="Repeats.", rich_help_panel=_FILTERS)] = None,
    defense: Annotated[list[str] | None, Option(help="A name or a label. Repeats.", rich_help_panel=_FILTERS)] = None,
    attack: Annotated[list[str] | None, Option(help="A name or a label. Repeats.", rich_help_panel=_FILTERS)] = None,
    threat: o.Threat = None,
    gpu_price: Annotated[float, Option(help="Dollars for an hour of one H100, for the attacker's cost.")] = 3.0,
    format: Annotated[str | None, Option(help="terminal, markdown, csv, json, latex, html, static or svg.")] = None,
    output: Annotated[list[Path] | None, Option(help="A file, in the format that its ending says. Repeats.")] = None,
    out: Annotated[Path, Option(help="The results folder, which is read unless --from is given.")] = DEFAULT_RESULTS,
    wandb: Annotated[Literal["online", "offline", "off"] | None, Option(help="Log it as a W&B run too.")] = None,
    publish: Annotated[bool, Option("--publish", help="Log it to W&B, and update its Report there.")] = False,
    as_json: o.Json = False,
) -> None:
    """Give each defense its verdict, and rank them by their worst case."""
    from bench.common.errors import InputError
    from bench.report import formats
    from bench.report.leaderboard.documents import print_leaderboard
    from bench.report.leaderboard.render import format_of, render_leaderboard, write_leaderboard
    from bench.report.wandb import leaderboard as publishing
    from bench.report.wandb.project import fetch_sources
    from bench.workflows.leaderboard import leaderboard

    if out.suffix in (".html", ".md", ".csv", ".tex", ".svg") and not out.is_dir():
        raise InputError(f"--out names the results folder. To write {out}, give --output.")
    chosen = "json" if as_json else None if format in (None, "terminal") else format_of(str(format))
    files = {path: chosen or format_of(path.suffix) for path in output or ()}
    given = fetch_sources(sources or [str(out)])
    filters = {"models": model or (), "defenses": defense or (), "attacks": attack or ()}
    found = leaderboard(given, **filters, gpu_price=gpu_price, threat=threat or ())
    for path, its_format in files.items():
        write_leaderboard(found, path, its_format)
        print(f"Wrote {path}", file=sys.stderr)
    if not files:
        print(render_leaderboard(found, chosen), end="") if chosen else print_leaderboard(found, formats.console())
    if publish:
        print(f"Published {publishing.publish(found, out)}", file=sys.stderr)
    elif wandb and wandb != "off":
        publishing.log_leaderboard_run(found, out, wandb)


def sync(
    out: o.Out = DEFAULT_RESULTS,
    wandb: Annotated[Literal["online", "offline"], Option(help="Where the runs go.")] = "online",
    private: Annotated[bool, Option("--private", help="Upload records of your own model or data too.")] = False,
) -> None:
    """Upload the stored records that the W&B project lacks."""
    from bench.report.wandb.project import sync

    print(f"New W&B runs: {len(sync(out, mode=wandb, private=private))}.")
