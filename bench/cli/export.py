"""`bench export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from bench.cli import options as o
from bench.common.files import DEFAULT_RESULTS


@o.takes("profile", *o.MODEL, "queries", "columns", "data_dir", "assignments", "plugins")
def export(
    given: o.Given,
    defense: Annotated[str, Option(help="NAME or NAME:key=value,...")],
    out: Annotated[Path, Option(help="A new or empty folder.")],
    threat: o.Threat = None,
    key_seed: Annotated[
        str | None,
        Option(help="A secret text that makes the keys and noise repeatable. By default they are new each time."),
    ] = None,
    enclave_mb: Annotated[
        float | None, Option(help="The megabytes that your enclave holds. An export that needs more is refused.")
    ] = None,
    results: Annotated[Path, Option(help="The results folder, for its records and calibration.")] = DEFAULT_RESULTS,
    as_json: o.Json = False,
) -> None:
    """Split a checkpoint into public/ and secured/, with a manifest of sizes and hashes."""
    from bench.report import formats
    from bench.report.progress import ProgressBars
    from bench.report.terminal.listings import print_export
    from bench.workflows.export import export

    given.update(key_seed=key_seed, threat=threat or (), enclave_mb=enclave_mb, results=results)
    manifest = export(defense, out, observers=[ProgressBars()], **given)
    print(manifest.model_dump_json()) if as_json else print_export(manifest, formats.console())
