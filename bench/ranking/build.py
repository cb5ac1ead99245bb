"""Builds a leaderboard from records. All verdicts come from here, except the `broken` tag on a cell's W&B run."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence

from bench.api.registry import normalise
from bench.metrics.comparison import compared
from bench.ranking.board import Board, Leaderboard
from bench.ranking.collect import published_records, tested_in_published
from bench.ranking.costs import GPU_PRICE
from bench.ranking.games import game_tables, with_untried
from bench.ranking.overview import overview_of
from bench.ranking.rank import ranked
from bench.ranking.tables import tables
from bench.ranking.threat import Threat
from bench.ranking.verdicts import judge
from bench.records.conditions import victim_of
from bench.records.grouping import grouped
from bench.records.schema import COPY, Record
from bench.records.tracks import PRIVATE, figure_of


def build_leaderboard(
    records: Sequence[Record],
    shown: Collection[str],
    threat: Threat,
    gpu_price: float = GPU_PRICE,
    attacks: Sequence[str] = (),
) -> Leaderboard:
    """Judge and rank the rows that hold a record whose id is in `shown`.

    All of `records` count for the verdicts, and so do the published ones of the same victims. If `attacks` names any,
    only those attacks count.
    """
    wanted = set(map(normalise, attacks))

    def counts(record: Record) -> bool:
        return not wanted or bool(wanted & {normalise(record.attack.name), normalise(record.attack.label)})

    victims = {record.provenance.model_digest for record in records if record.attack.game == COPY}
    # A weaker or failed run of a published cell must not hide the published result.
    figures = {record.id: figure_of(record) or 0 for record in records}
    published = [
        record
        for victim in sorted(filter(None, victims))
        for record in published_records(victim)
        if (figure_of(record) or 0) > figures.get(record.id, -math.inf)
    ]
    counted = compared(filter(counts, records), records)
    boards = tables(counted, attacks)
    judge(boards, tables(list(filter(counts, published))), tested_in_published, threat, gpu_price)
    boards = _keep_and_rank(boards, shown)
    overview = overview_of(boards)
    games = [with_untried(table, overview) for table in game_tables([r for r in counted if r.id in shown])]
    return Leaderboard(threat=threat, overview=overview, boards=boards, games=games)


def _keep_and_rank(boards: list[Board], ids: Collection[str]) -> list[Board]:
    """Keep only the rows that hold one of these record ids, and rank them. Boards with more rows come first."""
    for board in boards:
        board.rows = ranked([row for row in board.rows if any(record.id in ids for record in row.records)])
        used = {result.attack for row in board.rows for result in row.results}
        board.attacks = [attack for attack in board.attacks if attack in used]

    def place(board: Board) -> tuple[int, int, bool, str, str]:
        return -len(board.rows), -len(board.attacks), board.track != PRIVATE.name, board.model, board.group

    return sorted((board for board in boards if board.rows), key=place)


def one_per_cell(records: Iterable[Record]) -> list[Record]:
    """Keep one record of each cell, preferring a finished one, and then the one that recovers most."""
    copies = grouped(records, lambda record: (record.id, str(victim_of(record))))

    def priority(record: Record) -> tuple[bool, bool, bool, float, bool, str]:
        status = record.status
        return (
            status == "ok",
            status != "failed",
            bool(record.tuning),
            figure_of(record) or 0,
            not record.submitted,
            record.provenance.created,
        )

    return [max(copies[id], key=priority) for id in sorted(copies)]
