"""The tables that end a run: defense by attack, and what each defense serves."""

from collections.abc import Sequence

from rich.console import Console

from bench.metrics.leads import figure_over_seeds, recovered_over_seeds
from bench.metrics.warnings import MEANINGS
from bench.ranking.board import Leaderboard
from bench.ranking.notes import caveats
from bench.records.grouping import grouped, means
from bench.records.schema import COPY, Record, Score
from bench.records.tracks import TUNING_RECOVERED, figure_of, measure_of
from bench.report import formats
from bench.report.formats import number, one_line, percent, with_interval
from bench.report.leaderboard import text_tables, wording
from bench.report.leaderboard.documents import print_games, print_tables
from bench.report.record import milestone_table


def print_matrix(records: Sequence[Record], found: Leaderboard, out: Console) -> None:
    """Print one table for each group of comparable records, and then the verdicts in `found`."""
    copies = [record for record in records if record.attack.game == COPY]
    for group in grouped(copies, lambda record: record.group).values():
        first = group[0]
        out.print(f"\n{first.model}, profile {first.profile}, {first.dtype}, within {formats.budget(first.budget)}")
        _print_group(group, out)
        print_prices(group, out)
    print_games(found.games, out)
    for code in sorted({code for record in records for code in record.warnings}):
        out.print(f"{code}: {MEANINGS.get(code, 'a warning of the attack')}.")
    for board in found.boards:
        out.print("", *map(one_line, [wording.setting(board), *wording.answer(board)]), "", sep="\n")
        makers = (text_tables.verdicts, text_tables.doubts, text_tables.tuning_scores, text_tables.attackers_costs)
        print_tables(board, [make(board) for make in makers], out)
    if copies:
        out.print(wording.assumed_threat(found.threat), wording.READING, wording.ARITHMETIC, *caveats(copies), sep="\n")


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
    mean = means([record.metrics for record in seeds]).get
    lines = [f"recovered {with_interval(mean('recovered'), recovered_over_seeds(seeds))}"]
    if seeds[0].tuning:
        lines = [f"tuning recovered {with_interval(mean(TUNING_RECOVERED), figure_over_seeds(seeds))}"]
    if len(seeds) > 1 and mean(measure_of(seeds[0])) is not None:
        values = [figure_of(record) or 0.0 for record in seeds]
        lines.append(f"{len(seeds)} seeds: {percent(min(values))} to {percent(max(values))}")
    lines.append(f"ADR {percent(mean('adr'))}")
    if (delta := mean("delta_adr")) is not None:
        lines.append(f"delta ADR {delta:+z.1%}")
    lines += [f"agreement {percent(mean('agreement'))}", f"KL {number(mean('kl'))}"]
    return "\n".join(lines)


def print_prices(records: Sequence[Record], out: Console) -> None:
    """Print the scores and latency of each served model that differs from the victim. `records` are of one group."""
    changed = [record for record in records if record.status == "ok" and "latency_ratio" in record.price]
    if not changed:
        return
    first = changed[0]
    table = formats.table("served by", *first.scores, "perplexity", "KL", "ROUGE-1", "latency")
    scores = [_score(score.victim, score) for score in first.scores.values()]
    table.add_row("victim", *scores, number(first.price["victim_perplexity"]), "0", "1.00", "1.00x")
    # All attacks on one deployment hold the same figures, so each seed counts once.
    for label, own in grouped(changed, lambda record: record.defense.label).items():
        seeds = {record.seed: record for record in own}.values()
        served = means([{task: score.deployed for task, score in record.scores.items()} for record in seeds])
        price = means([record.price for record in seeds])
        scores = [_score(served[task], like) for task, like in first.scores.items()]
        fidelity = [number(price["perplexity"]), number(price["kl"]), f"{price['rouge1']:.2f}"]
        table.add_row(label, *scores, *fidelity, f"{price['latency_ratio']:.2f}x")
    out.print(f"\nWhat each defense serves in place of {first.model}")
    out.print(table)


def _score(value: float | None, like: Score) -> str:
    return percent(value) if like.accuracy else number(value)
