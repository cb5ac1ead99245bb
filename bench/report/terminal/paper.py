"""Our ratios beside those of the SOLID paper's Table 1, for the models that it covers."""

import csv
from collections.abc import Sequence
from statistics import fmean

from rich.console import Console

from bench.files import configs_folder
from bench.records.schema import Record
from bench.report import formats


def print_beside_paper(records: Sequence[Record], out: Console) -> None:
    """`records` are of one group. Nothing is printed unless the paper has their model, attack and defenses."""
    with (configs_folder() / "figures" / "solid-table1.csv").open(encoding="utf-8", newline="") as file:
        model = records[0].model.rpartition("/")[2].lower()
        printed = [row for row in csv.DictReader(file) if row["model"].lower() == model]
    if not printed:
        return
    done = [record for record in records if record.status == "ok" and record.attack.label == printed[0]["attack"]]
    columns = {name: [record for record in done if record.defense.label == name] for name in list(printed[0])[3:]}
    columns = {name: seeds for name, seeds in columns.items() if seeds}
    if not columns:
        return
    table = formats.table("ratio, %", *(header for name in columns for header in (name, "paper")))
    for row in printed:
        table.add_row(
            row["row"], *(text for name, seeds in columns.items() for text in (_ours(seeds, row["row"]), row[name]))
        )
    out.print(f"\n{printed[0]['attack']}, beside Table 1 of the SOLID paper", table)
    first = done[0]
    whole = len(first.scores) >= 17 and all(
        row.n == row.total and not row.partial_source for row in first.scores.values()
    )
    if not whole or first.budget.flops or first.budget.query_tokens:
        out.print("This run has a smaller budget or fewer items than the paper's, so the figures don't compare.")


def _ours(seeds: Sequence[Record], row: str) -> str:
    def ratio(record: Record) -> float | None:
        if row == "adr":
            return record.metrics["adr"]
        return record.scores[row].ratio if row in record.scores else record.domains.get(row)

    values = [value for record in seeds if (value := ratio(record)) is not None]
    return f"{100 * fmean(values):.1f}" if values else "-"
