"""The table of `bench cache`."""

from collections.abc import Sequence

from rich.console import Console

from bench.files import size
from bench.report import formats
from bench.workflows.cache import Cached


def print_cache(found: Sequence[Cached], pruned: bool, out: Console) -> None:
    table = formats.table("kind", "holds", "folder", "files", "size", *["freed"] * pruned, left=3)
    for kind in found:
        table.add_row(
            kind.kind, kind.holds, kind.folder, f"{kind.files:,}", size(kind.bytes), *[size(kind.freed)] * pruned
        )
    out.print(table if found else "Nothing is cached.")
