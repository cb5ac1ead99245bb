"""`bench cache`."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Option

from bench.cli import options as o
from bench.errors import InputError


def cache(
    prune: Annotated[bool, Option("--prune", help="Remove what no run can use, and each --kind.")] = False,
    kind: Annotated[list[str] | None, Option(help="A kind to remove, or all. Repeats.")] = None,
    older_than: Annotated[float, Option(help="Spare what is newer.", metavar="DAYS", min=0)] = 0,
    out: o.Out = o.RESULTS,
    as_json: o.Json = False,
) -> None:
    """Show what is cached, or prune it. Records stay."""
    from bench.report import formats
    from bench.report.terminal.cache import print_cache
    from bench.workflows import cache

    if (kind or older_than) and not prune:
        raise InputError("--kind and --older-than say what to remove. Add --prune.")
    found = cache.cache(out, prune=prune, kinds=kind or (), older_than=older_than)
    print(json.dumps(list(map(asdict, found)))) if as_json else print_cache(found, prune, formats.console())
