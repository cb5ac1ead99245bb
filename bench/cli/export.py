"""`bench export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from bench.cli import options as o


def export(
    defense: Annotated[str, Option(help="NAME or NAME:key=value,...")],
    out: Annotated[Path, Option(help="A new or empty folder.")],
    threat: o.Threat = None,
    profile: o.Profile = None,
    key_seed: Annotated[
        str | None,
        Option(help="A secret text that makes the keys and noise repeatable. By default they are new each time."),
    ] = None,
    enclave_mb: Annotated[
        float | None, Option(help="The megabytes that your enclave holds. An export that needs more is refused.")
    ] = None,
    seed: Annotated[int | None, Option(help="Accepted as in `bench run`. No key or noise follows from it.")] = None,
    model: o.Model = None,
    base: o.Base = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    chat_template: o.ChatTemplate = False,
    queries: o.Queries = None,
    columns: o.Columns = None,
    data_dir: o.DataDir = None,
    assignments: o.Set = None,
    plugin: o.Plugins = None,
    results: Annotated[Path, Option(help="The results folder, for its records and calibration.")] = o.RESULTS,
    as_json: o.Json = False,
) -> None:
    """Split a checkpoint into public/ and secured/, with a manifest of sizes and hashes."""
    from bench.report import formats
    from bench.report.progress import ProgressBars
    from bench.report.terminal.listings import print_export
    from bench.workflows.export.split import export

    manifest = export(
        defense,
        out,
        key_seed=key_seed,
        threat=threat or (),
        enclave_mb=enclave_mb,
        results=results,
        data_dir=data_dir,
        plugins=plugin or (),
        observers=[ProgressBars()],
        **o.settings(
            assignments,
            profile=profile,
            seeds=seed,
            model=model,
            base=base,
            device=device,
            dtype=dtype,
            chat_template=chat_template,
            queries=queries,
            columns=columns,
        ),
    )
    print(manifest.model_dump_json()) if as_json else print_export(manifest, formats.console())
