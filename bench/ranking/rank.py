"""Ranking defenses by their worst case."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from bench.hashing import digest
from bench.metrics.comparison import LOWER_REFERENCE, UPPER_REFERENCE, recovered_over_seeds, recovers_more
from bench.metrics.warnings import MIN_UTILITY
from bench.ranking.board import BROKEN, Board, Result, Row, Spend
from bench.ranking.standard import required
from bench.records.grouping import grouped, identity_of, mean, means, names_of
from bench.records.schema import COPY, Record
from bench.tasks.cloze import OFFLINE_TASKS

SMALLEST_CLAIM = 1.3e9
"""The SOLID paper claims nothing for models with fewer parameters."""


def boards(records: Sequence[Record], standard: Sequence[str], only: Sequence[str] = ()) -> list[Board]:
    """One for each setting, the fullest first. A defense needs a result of each `standard` attack to be ranked."""
    copies = (record for record in records if record.attack.game == COPY)
    settings = grouped(copies, lambda r: (r.group, r.provenance.model_digest, r.profile, r.dtype, r.budget))
    found = [_board(same, standard, only) for group in settings.values() for same in _by_items(group)]
    return sorted(found, key=lambda board: (-len(board.ranked), -len(board.rows), board.model, board.group))


def _by_items(records: list[Record]) -> list[list[Record]]:
    """A record's `group` is only its word, and paired intervals need the very same items."""
    scored = grouped((r for r in records if r.scores), lambda r: digest({row: i.index for row, i in r.items.items()}))
    most, *others = sorted(scored.values(), key=len, reverse=True) or [[]]
    return [most + [record for record in records if not record.scores], *others]


def _board(records: list[Record], standard: Sequence[str], only: Sequence[str]) -> Board:
    records = sorted(records, key=lambda record: (record.seed, record.id))
    defenses, attacks = names_of([r.defense for r in records]), names_of([r.attack for r in records])
    order = {name: place for place, name in enumerate(standard)}
    columns = sorted(attacks.values(), key=lambda name: (order.get(name.partition(":")[0], len(order)), name))
    # Only the newest version of an attack is the standard one, or an old weak one could stand in for it.
    newest = {use.label: use.version for use in sorted((r.attack for r in records), key=lambda use: use.version)}
    rows = []
    for key, own in grouped(records, lambda record: identity_of(record.defense)).items():
        # Copies that start from different public bases are different attacks.
        by_attack = grouped(own, lambda r: (identity_of(r.attack), r.base if "base" in r.attack.needs else None))
        results = [
            _result(attacks[attack], seeds, attack[0] in standard and attack[1] == newest[attack[0]])
            for (attack, _), seeds in by_attack.items()
        ]
        results.sort(key=lambda result: columns.index(result.attack))
        rows.append(_row(defenses[key], results, standard))
    first = max(records, key=lambda record: bool(record.scores))
    base = next((record.base for record in records if record.base), None)
    return Board(
        **first.model_dump(include={"group", "model", "parameters", "profile", "dtype", "budget"}),
        model_digest=first.provenance.model_digest,
        base=base,
        items={row: score.n for row, score in first.scores.items()},
        attacks=columns,
        only=list(only),
        notes=_notes(records, rows, base),
        rows=_ranked(rows),
    )


def over_seeds(seeds: list[Record]) -> dict[str, Any]:
    """What every row says of its records, one for each seed. A failure on any seed shows."""
    done = [record for record in seeds if record.status == "ok"]
    telling = min(seeds, key=lambda record: ("failed", "ok", "not_applicable").index(record.status))
    return {
        "status": telling.status,
        "reason": telling.reason,
        "seeds": [record.seed for record in done],
        "warnings": sorted({code for record in done for code in record.warnings}),
        "ids": [record.id for record in seeds],
        "records": seeds,
    }


def _result(name: str, records: list[Record], standard: bool) -> Result:
    # A seed that ran twice, as on two copies of the queries, counts once and at its strongest.
    seeds = [
        max(same, key=lambda record: (record.status == "ok", record.metrics.get("recovered") or 0))
        for same in grouped(records, lambda record: record.seed).values()
    ]
    done, attack = [record for record in seeds if record.status == "ok"], seeds[0].attack
    metrics = means([record.metrics for record in done])
    recovered = metrics.pop("recovered", None)
    values = [record.metrics["recovered"] or 0.0 for record in done] if recovered is not None else []
    curve = _curve(done) if values else []
    past_half = list(takewhile(lambda point: point.recovered >= BROKEN, reversed(curve)))
    return Result(
        attack=name,
        standard=standard,
        uses_base="base" in attack.needs,
        **over_seeds(seeds),
        recovered=recovered,
        interval=recovered_over_seeds(done) if values else None,
        seed_range=(min(values), max(values)) if len(values) > 1 else None,
        metrics=metrics,
        ratios=means([{row: score.ratio for row, score in record.scores.items()} for record in done]),
        domains=means([record.domains for record in done]),
        curve=curve,
        half=past_half[-1] if past_half else None,
    )


def _curve(seeds: Sequence[Record]) -> list[Spend]:
    """The milestones that every seed has, and then the end, unless the attack offered that itself."""
    ways = []
    for record in seeds:
        points = {m.label: (m.flops, m.query_tokens, m.metrics.get("recovered")) for m in record.milestones}
        end = (record.cost.flops, record.cost.query_tokens, record.metrics["recovered"])
        offered = any(not m.brief and m.metrics.get("kl") == record.metrics.get("kl") for m in record.milestones)
        ways.append({label: p for label, p in (points if offered else {**points, "": end}).items() if None not in p})
    shared = [[way[label] for way in ways] for label in ways[0] if all(label in way for way in ways)]
    middles = ([mean(column) for column in zip(*points, strict=True)] for points in shared)
    return [Spend(flops=flops, query_tokens=tokens, recovered=recovered) for flops, tokens, recovered in middles]


def _row(name: str, results: list[Result], standard: Sequence[str]) -> Row:
    records = [record for result in results for record in result.records]
    done = [record for record in records if record.status == "ok" and record.scores]
    counted = [result for result in results if result.recovered is not None and not result.uses_base]
    based = [result for result in results if result.metrics.get("base_kl_closed") is not None]
    # All attacks on one deployment hold the same price, so each seed counts once.
    served = list({record.seed: record for record in done}.values())
    price = means([{"secured_fraction": r.defense.secured_fraction, **r.price} for r in served])
    # Of attacks that recover the same, the cheapest is named.
    by_cost = sorted(counted, key=lambda result: result.curve[-1].flops if result.curve else 0)
    return Row(
        defense=name,
        summary=records[0].defense.summary,
        reference=records[0].defense.name in (UPPER_REFERENCE, LOWER_REFERENCE),
        unranked=_objections(results, counted, standard, price.get("utility")),
        strongest=max(by_cost, key=lambda result: result.recovered or 0.0, default=None),
        from_base=max(based, key=lambda result: result.metrics["base_kl_closed"] or 0.0, default=None),
        half=min((result.half for result in counted if result.half), key=_dearness, default=None),
        secured_layers=sorted({layer for record in records for layer in record.defense.secured_layers}),
        price=price,
        results=results,
    )


def _objections(
    results: list[Result], counted: list[Result], standard: Sequence[str], utility: float | None
) -> list[str]:
    records = [record for result in results for record in result.records]
    tried = {result.records[0].attack.label for result in results if result.standard}
    objections = []
    newest_format = max(record.schema_version for record in records)
    if missing := [name for name in required(standard, newest_format) if name not in tried]:
        objections.append(f"not run: {', '.join(missing)}")
    if failed := [result.attack for result in results if result.standard and result.status == "failed"]:
        objections.append(f"failed: {', '.join(failed)}")
    if not counted and not objections:
        scored = any(record.status == "ok" for record in records)
        objections.append("the victim is above chance on no task" if scored else f"n/a: {results[0].reason}")
    for seed, same in grouped((r for r in records if r.status == "ok"), lambda record: record.seed).items():
        if len(choices := sorted({tuple(record.defense.secured_layers) for record in same})) > 1:
            layers = " or ".join(str(list(choice)) for choice in choices)
            objections.append(f"at seed {seed} its attacks met different layers, {layers}: run them on one machine")
    if utility is not None and utility < MIN_UTILITY:
        objections.append(f"its served model keeps only {utility:.0%} of the victim's score above chance")
    aiming = [record for record in records if "release" in record.attack.needs]
    if any(record.defense.releases for record in records) and not any(record.status == "ok" for record in aiming):
        objections.append("it releases transformed weights that no attack here aims at")
    return objections


def _dearness(half: Spend | None) -> tuple[float, float]:
    return (half.flops, half.query_tokens) if half else (math.inf, math.inf)


def _ranked(rows: list[Row]) -> list[Row]:
    """A row's rank is 1 plus the number of rows that give up significantly less."""
    rivals = [(row, row.strongest) for row in rows if row.strongest and not row.unranked]
    rivals.sort(key=lambda rival: rival[1].recovered or 0.0)
    rank = 1
    for below, (row, ours) in enumerate(rivals):
        safer = sum(recovers_more(ours.finished, theirs.finished) for _, theirs in rivals[:below])
        row.rank = rank = max(rank, 1 + safer)  # A row whose figure is in doubt must not pass one that gives up less.
    for row, _ in rivals:
        row.tied = any(other is not row and other.rank == row.rank for other, _ in rivals)

    def place(row: Row) -> tuple[float, float, float, float, str]:
        flops, tokens = _dearness(row.half) if row.rank else (0, 0)
        recovered = (row.strongest.recovered or 0.0) if row.strongest else math.inf
        return row.rank or math.inf, -flops, -tokens, recovered if row.rank else 0, row.defense

    return sorted(rows, key=place)


def _notes(records: Sequence[Record], rows: Sequence[Row], base: str | None) -> list[str]:
    notes = []
    if base and not any(row.from_base for row in rows):
        notes.append(f"This model was tuned from {base}, and no attack here starts from that. Run one with --base.")
    notes.append("The ranking assumes that the attacker has no public base of this model.")
    if len({record.queries[0].digest for record in records if record.queries}) > 1:
        notes.append("These records were made with slightly different copies of the query mix.")
    if len({record.provenance.data.get("fidelity") for record in records}) > 1:
        notes.append("Agreement and KL were measured on slightly different copies of the text.")
    if short := dict.fromkeys(mix.name for record in records for mix in record.queries if mix.missing):
        notes.append(f"These query mixes lacked some of their published rows: {', '.join(short)}.")
    return notes + caveats(records)


def caveats(records: Sequence[Record]) -> list[str]:
    """What figures from these records' setting can't show."""
    notes = []
    if any(task in OFFLINE_TASKS for record in records for task in record.scores):
        notes.append(
            "The offline and nightly tasks are easy and can overstate an attack. Judge a defense on real benchmarks, "
            "as under --profile quick."
        )
    if any(record.parameters < SMALLEST_CLAIM for record in records):
        notes.append("SOLID's claims start at 1.3B parameters; a smaller model says nothing about 7B or 70B ones.")
    return notes
