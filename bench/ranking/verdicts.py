"""Gives each defense its verdict: `broken` if an attack recovers half, `held` if no doubt is left, else `open`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial

from bench.metrics.comparison import LOWER_REFERENCE
from bench.ranking.board import Board, Result, Row
from bench.ranking.costs import attackers_cost
from bench.ranking.doubts import doubts_of, reasons_for_no_rank
from bench.ranking.known_runs import KnownRuns
from bench.ranking.notes import has_easy_tasks
from bench.ranking.old_formats import has_current_size
from bench.ranking.results import breaks_within, gives_up_more, is_break
from bench.ranking.schemes import TestedAttack, tested_by
from bench.ranking.tables import strongest_of
from bench.ranking.threat import Threat
from bench.records.conditions import victim_of
from bench.records.grouping import grouped


def judge(
    boards: Sequence[Board],
    others: Sequence[Board],
    tested_in_published: Callable[[], Collection[TestedAttack]],
    threat: Threat,
    gpu_price: float,
) -> None:
    """Set the verdict and the attacker's cost of each row in `boards`. The runs in `others` count as evidence."""
    everything = [*boards, *others]
    known = KnownRuns(everything)
    breaks = (result for board in everything for row in board.rows for result in row.results if is_break(result))
    by_victim = grouped((record for result in breaks for record in result.finished), victim_of)

    def is_tested(here: Collection[TestedAttack], attack: TestedAttack) -> bool:
        return attack in here or attack in tested_in_published()

    for board in boards:
        board.threat = threat
        here = tested_by(by_victim.get(victim_of(board.rows[0].records[0]), []))
        for row in board.rows:
            _judge_row(board, row, known, partial(is_tested, here), threat, gpu_price)


def _judge_row(
    board: Board,
    row: Row,
    known: KnownRuns,
    is_tested: Callable[[TestedAttack], bool],
    threat: Threat,
    gpu_price: float,
) -> None:
    everywhere, same_items = known.against(row), known.on_same_items(row)
    breaks = breaks_within(same_items, threat) or breaks_within(everywhere, threat)
    row.cost = attackers_cost(breaks or list(filter(is_break, everywhere)), same_items, gpu_price)
    row.price = _with_current_size(row, everywhere)
    broken_here = row.strongest is not None and is_break(row.strongest)
    if not broken_here:
        row.unranked = reasons_for_no_rank(board, row, is_tested)
    if not breaks:
        row.worst_case = strongest_of([r for r in same_items if not is_break(r)]) or strongest_of(same_items)
        row.doubts = doubts_of(board, row, known, is_tested, threat)
        row.verdict = "open" if row.doubts else "held"
        return
    on_real_tasks = [result for result in breaks if not has_easy_tasks(result.records)]
    worst = strongest_of(breaks_within(row.results, threat) or on_real_tasks or breaks)
    assert worst
    row.verdict, row.worst_case = "broken", worst
    if row.broken_elsewhere:
        row.unranked += [f"{worst.attack} breaks it in another table"] * (not broken_here)
    elif board.floor and row.records[0].defense.name != LOWER_REFERENCE:
        row.at_floor = not gives_up_more(worst, board.floor)


def _with_current_size(row: Row, results: Sequence[Result]) -> dict[str, float | None]:
    """Return the row's `price`, with the largest enclave size that the newest-format records give for its layers.

    Earlier formats left out the public weights that run inside.
    """
    records = [record for result in results for record in result.finished if "secured_megabytes" in record.price]
    dtype, layers = row.records[0].dtype, set(row.secured_layers)
    records = [record for record in records if record.dtype == dtype and set(record.defense.secured_layers) <= layers]
    if not (records and row.price):
        return row.price
    newest = max(records, key=lambda record: (has_current_size(record), record.price["secured_megabytes"]))
    return {**row.price, "secured_megabytes": newest.price["secured_megabytes"]}
