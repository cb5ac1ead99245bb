"""A leaderboard as rows of raw values, for CSV and W&B."""

from collections.abc import Iterator
from typing import Any

from bench.ranking.board import Board, Leaderboard, Result

_PRICES = ("secured_fraction", "secured_megabytes", "secured_flops_share", "utility", "latency_ratio")


def defense_rows(found: Leaderboard) -> Iterator[dict[str, Any]]:
    for board in found.boards:
        for row in board.rows:
            yield {
                **_setting(board),
                "rank": row.rank,
                "tied": row.tied,
                "defense": row.defense,
                "unranked": "; ".join(row.unranked),
                "only_attacks": "; ".join(board.only),
                "strongest_attack": row.strongest and row.strongest.attack,
                **_figures(row.strongest),
                "half_query_tokens": row.half and row.half.query_tokens,
                "half_flops": row.half and row.half.flops,
                "base_kl_closed": row.from_base and row.from_base.metrics["base_kl_closed"],
                **{name: row.price.get(name) for name in _PRICES},
                "summary": row.summary,
            }


def cell_rows(found: Leaderboard) -> Iterator[dict[str, Any]]:
    for board in found.boards:
        for row in board.rows:
            for result in row.results:
                names = {"defense": row.defense, "attack": result.attack}
                state = {"status": result.status, "reason": result.reason, "warnings": ", ".join(result.warnings)}
                yield {**_setting(board), **names, **state, **_figures(result), "ids": " ".join(result.ids)}


def game_rows(found: Leaderboard) -> Iterator[dict[str, Any]]:
    """One for each figure that a privacy attack's or a customisation's table shows."""
    for table in found.games:
        for row in table.rows:
            for name in table.columns:
                low, high = row.intervals.get(name, (None, None))
                setting = table.model_dump(include={"group", "model", "profile", "dtype", "attack"})
                figure = {"figure": name, "value": row.metrics.get(name), "low": low, "high": high}
                yield {**setting, "defense": row.defense, "status": row.status, **figure}


def _setting(board: Board) -> dict[str, Any]:
    return {**board.model_dump(include={"group", "model", "profile", "dtype"}), **board.budget.model_dump()}


def _figures(result: Result | None) -> dict[str, Any]:
    low, high = (result and result.interval) or (None, None)
    return {
        "recovered": result and result.recovered,
        "recovered_low": low,
        "recovered_high": high,
        "seeds": result and len(result.seeds),
        **{name: result and result.metrics.get(name) for name in ("adr", "agreement", "kl")},
    }
