"""Print a run's figures beside those of Table 1 in the SOLID paper."""

import csv
from collections.abc import Sequence

from rich.console import Console

from bench.common.files import configs_folder
from bench.records.grouping import grouped, means
from bench.records.schema import COPY, Record
from bench.report import formats
from bench.report.formats import percent


def print_beside_paper(records: Sequence[Record], out: Console) -> None:
    """Print a table for each group of comparable records whose model, attack and defenses are in the paper."""
    copies = [record for record in records if record.attack.game == COPY]
    for group in grouped(copies, lambda record: record.group).values():
        _print_group(group, out)


def _print_group(records: Sequence[Record], out: Console) -> None:
    with (configs_folder() / "figures" / "solid-table1.csv").open(encoding="utf-8", newline="") as file:
        model = records[0].model.rpartition("/")[2].lower()
        paper = [row for row in csv.DictReader(file) if row["model"].lower() == model]
    if not paper:
        return
    done = [record for record in records if record.status == "ok" and record.attack.label == paper[0]["attack"]]
    seeds = grouped(done, lambda record: record.defense.label)
    columns = {name: means(list(map(_ratios, seeds[name]))) for name in list(paper[0])[3:] if name in seeds}
    if not columns:
        return
    table = formats.table("ratio, %", *(header for name in columns for header in (name, "paper")))
    for row in paper:
        pairs = ((percent(ours.get(row["row"])).removesuffix("%"), row[name]) for name, ours in columns.items())
        table.add_row(row["row"], *(text for pair in pairs for text in pair))
    out.print(f"\n{paper[0]['attack']} on {records[0].model}, beside Table 1 of the SOLID paper", table)
    first = done[0]
    whole = len(first.scores) >= 17 and all(
        row.n == row.total and not row.partial_source for row in first.scores.values()
    )
    if not whole or first.budget.flops or first.budget.query_tokens:
        out.print("This run has a smaller budget or fewer items than the paper's, so the figures don't compare.")


def _ratios(record: Record) -> dict[str, float | None]:
    """Return a record's ratios under the names of the paper's rows."""
    return {
        **record.domains,
        **{task: score.ratio for task, score in record.scores.items()},
        "adr": record.metrics["adr"],
    }
