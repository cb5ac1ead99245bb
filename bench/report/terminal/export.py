"""What `bench export` wrote."""

from rich.console import Console

from bench.report import formats
from bench.workflows.export.manifest import SIDES, Manifest


def print_export(manifest: Manifest, out: Console) -> None:
    share = formats.percent(manifest.secured_parameters / manifest.parameters)
    out.print(f"{manifest.model} under {manifest.defense}: {manifest.secured_parameters:,} weights secured ({share})")
    table = formats.table("folder", "files", "megabytes")
    for side in SIDES:
        sizes = [entry.bytes for name, entry in manifest.files.items() if name.startswith(f"{side}/")]
        table.add_row(f"{side}/", str(len(sizes)), f"{sum(sizes) / 1e6:,.1f}")
    out.print(table)
    out.print("Only public/ is for the customer to read.")
