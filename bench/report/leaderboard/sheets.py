"""A board as tables of plain text, which each format escapes in its own way."""

from __future__ import annotations

from dataclasses import dataclass, field

from bench.ranking.board import Board, GameTable, Result, Row
from bench.ranking.choose import by_base, closed
from bench.report.formats import number, percent, with_interval
from bench.report.leaderboard import wording
from bench.report.record import MILESTONE_HEADERS, milestone_figures

_PRICE = ("secured", "utility")


@dataclass(frozen=True)
class Sheet:
    title: str
    headers: list[str]
    rows: list[list[str]]
    left: int = 1
    """The first columns hold names, and the others numbers."""
    totals: set[int] = field(default_factory=set)
    """The rows that sum others up."""


def everything(board: Board) -> list[Sheet]:
    """Where the base is public, what it gives away comes first."""
    return [sheet for make in (from_base, ranking, unranked, costs, grid, curves) if (sheet := make(board)).rows]


def from_base(board: Board) -> Sheet:
    rows = [
        [wording.name(row), best.attack, percent(closed(best)), *_fidelity(best), percent(_secured(row))]
        for row, best in by_base(board)
    ]
    headers = ["defense", "attack", "base's KL closed", "agreement", "KL", "secured"]
    return Sheet(f"Starting from the public base {board.base}", headers, rows, left=2)


def ranking(board: Board) -> Sheet:
    rows = [
        [wording.rank(row), wording.name(row), best.attack, wording.recovered(best), wording.seeds(best), *_price(row)]
        for row in board.ranked
        if (best := row.strongest)
    ]
    return Sheet("Ranking", ["rank", "defense", "strongest attack", "recovered", "seeds", *_PRICE], rows, left=3)


def costs(board: Board) -> Sheet:
    rows = [
        [row.defense, *_price(row), *_load(row), wording.spend(row.half) if row.half or row.rank else "-"]
        for row in board.rows
        if row.price
    ]
    headers = ["defense", *_PRICE, "enclave MB", "enclave FLOPs", "latency", "copying half takes at most"]
    return Sheet("What each defense costs", headers, rows)


def unranked(board: Board) -> Sheet:
    rows = []
    for row in (row for row in board.rows if not row.rank):
        best = [row.strongest.attack, wording.recovered(row.strongest)] if row.strongest else ["-", "-"]
        rows.append([wording.name(row), "; ".join(row.unranked), *best, percent(_secured(row))])
    return Sheet("Not ranked", ["defense", "why", "strongest so far", "recovered", "secured"], rows, left=3)


def grid(board: Board) -> Sheet:
    rows = []
    for row in board.rows:
        found = {result.attack: wording.outcome(result) for result in row.results}
        rows.append([row.defense, *(found.get(attack, "") for attack in board.attacks)])
    return Sheet("Recovered by each attack", ["defense", *board.attacks], rows)


def curves(board: Board) -> Sheet:
    """The copies that attacks offered for scoring in full, as `distill` does for each mix."""
    rows = [
        [row.defense, result.attack, point.label, str(record.seed), *milestone_figures(point)]
        for row in board.rows
        for result in row.results
        for record in result.finished
        for point in record.milestones
        if not point.brief
    ]
    headers = ["defense", "attack", "copy", "seed", *MILESTONE_HEADERS]
    return Sheet("Recovered as the attacker spends more", headers, rows, left=3)


def ratios(board: Board, attack: str | None) -> Sheet:
    """As the SOLID paper's Table 1: benchmarks within domains, against one attack or else each row's strongest."""
    columns: dict[str, Result] = {}
    for row in board.rows:
        found = next((result for result in row.results if result.attack == attack), None) if attack else row.strongest
        if found and found.ratios:
            columns[row.defense if attack else f"{row.defense}, by {found.attack}"] = found
    results, rows, totals = list(columns.values()), [], set()
    scores = results[0].finished[0].scores if results else {}
    for domain in dict.fromkeys(score.domain for score in scores.values()):
        for task in (task for task, score in scores.items() if score.domain == domain):
            rows.append([domain or "", task, *(percent(result.ratios.get(task)) for result in results)])
        if domain:
            totals.add(len(rows))
            rows.append([domain, "mean", *(percent(result.domains.get(domain)) for result in results)])
    if results:
        totals.update((len(rows), len(rows) + 1))
        rows.append(["all", "ADR", *(percent(result.metrics.get("adr")) for result in results)])
        rows.append(["all", "recovered", *(percent(result.recovered) for result in results)])
    title = f"Ratios under {attack or 'the strongest attack'}"
    return Sheet(title, ["domain", "benchmark", *columns], rows, left=2, totals=totals)


def game(table: GameTable) -> Sheet:
    rows = []
    for row in table.rows:
        shares = row.records[0].attack.columns
        figures = [
            with_interval(row.metrics.get(name), row.intervals.get(name)) if shares else number(row.metrics.get(name))
            for name in table.columns
        ]
        remarks = [f"{row.status}: {row.reason}"] * (row.status != "ok") + row.warnings
        remarks += [f"one run with {', '.join(row.same_as)}"] * bool(row.same_as)
        remarks += [f"{len(row.seeds)} seeds"] * (len(row.seeds) > 1)
        rows.append([row.defense, "; ".join(remarks), *figures])
    title = f"{table.attack} on {table.model}, profile {table.profile}"
    return Sheet(title, ["defense", "remarks", *table.columns], rows, left=2)


def _fidelity(result: Result) -> list[str]:
    return [percent(result.metrics.get("agreement")), number(result.metrics.get("kl"))]


def _secured(row: Row) -> float | None:
    return row.price.get("secured_fraction")


def _price(row: Row) -> list[str]:
    return [percent(_secured(row)), percent(row.price.get("utility"))]


def _load(row: Row) -> list[str]:
    megabytes, latency = row.price.get("secured_megabytes"), row.price.get("latency_ratio")
    return [
        "-" if megabytes is None else f"{megabytes:,.1f}",
        percent(row.price.get("secured_flops_share")),
        "same" if latency is None else f"{latency:.2f}x",
    ]
