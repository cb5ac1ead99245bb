"""The defense-by-attack table that ends a run."""

from collections.abc import Sequence
from statistics import fmean

from rich.console import Console

from bench.metrics.comparison import recovered_over_seeds
from bench.metrics.warnings import MEANINGS
from bench.ranking.games import game_tables
from bench.ranking.rank import caveats
from bench.records.grouping import grouped
from bench.records.schema import COPY, Record
from bench.report import formats
from bench.report.formats import number, percent, with_interval
from bench.report.leaderboard.documents import print_games
from bench.report.record import milestone_table
from bench.report.terminal.paper import print_beside_paper
from bench.report.terminal.prices import print_prices


def print_matrix(records: Sequence[Record], out: Console) -> None:
    """One table for each group of comparable records."""
    copies = [record for record in records if record.attack.game == COPY]
    for group in grouped(copies, lambda record: record.group).values():
        first = group[0]
        out.print(f"\n{first.model}, profile {first.profile}, {first.dtype}, within {formats.budget(first.budget)}")
        _print_group(group, out)
        print_beside_paper(group, out)
        print_prices(group, out)
    print_games(game_tables(records), out)
    for code in sorted({code for record in records for code in record.warnings}):
        out.print(f"{code}: {MEANINGS.get(code, 'a warning of the attack')}.")
    if copies:
        out.print(
            "recovered: the share of the victim's score above chance that the replica has, with its 95% interval."
        )
        out.print("A low figure means not broken within this budget, never secure.", *caveats(copies), sep="\n")


def _print_group(records: Sequence[Record], out: Console) -> None:
    cells = grouped(records, lambda record: (record.defense.label, record.attack.label))
    defenses, attacks = (list(dict.fromkeys(labels)) for labels in zip(*cells, strict=True))
    grid = formats.table("defense", "secured", *attacks)
    grid.show_lines = len(defenses) > 1
    for defense in defenses:
        shares = {percent(r.defense.secured_fraction) for r in records if r.defense.label == defense} - {"-"}
        grid.add_row(defense, " / ".join(sorted(shares)), *(_cell(cells.get((defense, a), [])) for a in attacks))
    out.print(grid)
    for record in records:
        name = f"{record.id}  {record.attack.label} against {record.defense.label}, seed {record.seed}"
        remark = f"{record.status}: {record.reason}" if record.reason else ", ".join(record.warnings)
        out.print(f"{name}  ({remark})" if remark else name)
        if any(not point.brief for point in record.milestones):
            out.print(milestone_table(record))


def _cell(seeds: Sequence[Record]) -> str:
    if not seeds:
        return ""
    if any(record.status == "failed" for record in seeds):
        return "FAILED"
    if any(record.status == "not_applicable" for record in seeds):
        return "n/a"

    def mean(metric: str) -> float | None:
        values = [value for record in seeds if (value := record.metrics.get(metric)) is not None]
        return fmean(values) if len(values) == len(seeds) else None

    lines = [f"recovered {with_interval(mean('recovered'), recovered_over_seeds(seeds))}"]
    if len(seeds) > 1 and mean("recovered") is not None:
        values = [record.metrics["recovered"] or 0.0 for record in seeds]
        lines.append(f"{len(seeds)} seeds: {percent(min(values))} to {percent(max(values))}")
    lines.append(f"ADR {percent(mean('adr'))}")
    if (delta := mean("delta_adr")) is not None:
        lines.append(f"delta ADR {delta:+z.1%}")
    lines += [f"agreement {percent(mean('agreement'))}", f"KL {number(mean('kl'))}"]
    if (closed := mean("base_kl_closed")) is not None:
        lines.append(f"base's KL closed {percent(closed)}")
    return "\n".join(lines)
