"""`bench list`, `bench show`, `bench data` and `bench cache`."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Exit, Option

from bench.cli import options as o
from bench.common.errors import InputError
from bench.common.files import DEFAULT_RESULTS


@o.takes("plugins")
def list_plugins(
    given: o.Given,
    name: Annotated[str | None, Argument(help="A defense or attack to describe in full.")] = None,
    as_json: o.Json = False,
) -> None:
    """List the defenses, attacks, profiles, configs and query mixes."""
    from bench.report import formats
    from bench.report.terminal.listings import print_catalogue, print_plugin
    from bench.workflows.catalogue import catalogue, described

    files = given.get("plugins", ())
    found = described(name, files) if name else catalogue(files)
    for problem in found.get("problems", ()):
        print(problem, file=sys.stderr)
    if as_json:
        print(json.dumps(found, default=str))
    else:
        (print_plugin if name else print_catalogue)(found, formats.console())


def show(
    id: Annotated[str | None, Argument(help="A record's id, or its start. With none, all are listed.")] = None,
    out: o.Out = DEFAULT_RESULTS,
    as_json: o.Json = False,
) -> None:
    """Show a stored record."""
    from bench.records.local_commands import with_local_commands
    from bench.report import formats
    from bench.report.record import print_record, record_list
    from bench.workflows.show import stored_record, stored_records

    if id:
        record = stored_record(out, id)
        (local,) = with_local_commands([record], out)
        print(record.model_dump_json()) if as_json else print_record(local, formats.console())
    elif as_json:
        print(json.dumps([record.model_dump(mode="json") for record in stored_records(out)]))
    else:
        formats.console().print(record_list(stored_records(out)))


@o.takes("profile", "tasks", "queries", "columns", "data_dir", "plugins")
def data(
    given: o.Given,
    config: Annotated[str | None, Option(help="A config, to cover all that it runs.")] = None,
    attack: Annotated[list[str] | None, Option(help="Add this attack's own data. Repeats.")] = None,
    domain: Annotated[list[str] | None, Option(help="Add this customisation domain's data. Repeats.")] = None,
    download: Annotated[bool, Option("--download", help="Download what is missing into the data folder.")] = False,
    as_json: o.Json = False,
) -> None:
    """Show which datasets a profile needs, which are present, and their licences."""
    from bench.report import formats
    from bench.report.terminal.listings import dataset_table
    from bench.workflows.data import datasets

    found = datasets(attack or (), config=config, download=download, domains=domain or (), **given)
    if as_json:
        print(json.dumps([asdict(dataset) for dataset in found]))
    else:
        formats.console().print(dataset_table(found) if found else "This needs no dataset.")
    if any(dataset.problem for dataset in found):
        raise Exit(1)


def cache(
    prune: Annotated[bool, Option("--prune", help="Remove what no run can use, and each --kind.")] = False,
    kind: Annotated[list[str] | None, Option(help="A kind to remove, or all. Repeats.")] = None,
    older_than: Annotated[float, Option(help="Spare what is newer.", metavar="DAYS", min=0)] = 0,
    out: o.Out = DEFAULT_RESULTS,
    as_json: o.Json = False,
) -> None:
    """Show what is cached, or prune it. Records stay."""
    from bench.report import formats
    from bench.report.terminal.listings import print_cache
    from bench.workflows import cache

    if (kind or older_than) and not prune:
        raise InputError("--kind and --older-than say what to remove. Add --prune.")
    found = cache.cache(out, prune=prune, kinds=kind or (), older_than=older_than)
    print(json.dumps(list(map(asdict, found)))) if as_json else print_cache(found, prune, formats.console())
