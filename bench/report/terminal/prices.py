"""What a defense costs its own user, where the served model is not the victim."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from rich.console import Console
from rich.table import Table

from bench.records.grouping import grouped
from bench.records.schema import Record, Score
from bench.report import formats
from bench.report.formats import number, percent


def print_prices(records: Sequence[Record], out: Console) -> None:
    """One table for each group of comparable records, or nothing if every defense serves the victim as it is."""
    changed = (record for record in records if record.status == "ok" and "latency_ratio" in record.price)
    for group in grouped(changed, lambda record: record.group).values():
        out.print(f"\nWhat each defense serves in place of {group[0].model}")
        out.print(_table(group))


def _table(records: Sequence[Record]) -> Table:
    first = records[0]
    table = formats.table("served by", *first.scores, "perplexity", "KL", "ROUGE-1", "latency")
    scores = [_score(score.victim, score) for score in first.scores.values()]
    table.add_row("victim", *scores, number(first.price["victim_perplexity"]), "0", "1.00", "1.00x")
    # All attacks on one deployment hold the same figures, so each seed counts once.
    for label, own in grouped(records, lambda record: record.defense.label).items():
        seeds = {record.seed: record for record in own}.values()
        scores = [_score(fmean(r.scores[row].deployed for r in seeds), like) for row, like in first.scores.items()]
        perplexity, kl, rouge, latency = (_mean(seeds, key) for key in ("perplexity", "kl", "rouge1", "latency_ratio"))
        table.add_row(label, *scores, number(perplexity), number(kl), f"{rouge:.2f}", f"{latency:.2f}x")
    return table


def _mean(records: Iterable[Record], key: str) -> float:
    return fmean(value for record in records if (value := record.price[key]) is not None)


def _score(value: float, like: Score) -> str:
    return percent(value) if like.accuracy else number(value)
