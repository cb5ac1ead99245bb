"""A leaderboard as one W&B run."""

from __future__ import annotations

from typing import Any

from bench.ranking.board import Leaderboard
from bench.report.leaderboard.page import as_html
from bench.report.wandb.destination import Destination, table_of

LEADERBOARD = "leaderboard"


def tables_of(found: Leaderboard) -> dict[str, list[dict[str, Any]]]:
    """Those that have rows, by the key that they are logged under."""
    frames = {"ranking": found.to_frame(), "cells": found.to_frame("attack"), "games": found.to_frame("game")}
    # To W&B a NaN is a number, and only None is an empty cell.
    return {name: f.astype(object).where(f.notna(), None).to_dict("records") for name, f in frames.items() if len(f)}


def log_leaderboard(destination: Destination, found: Leaderboard, matrix: str | None = None) -> Any:
    """Returns the finished run."""
    import wandb

    tables = tables_of(found)
    defenses = tables.get("ranking", [])
    logged = {name: table_of(rows) for name, rows in tables.items()}
    logged["page"] = wandb.Html(as_html(found), inject=False, data_is_not_path=True)
    for board in found.boards:  # Settings that don't compare share no chart.
        if scored := [row for row in defenses if row["group"] == board.group and row["recovered"] is not None]:
            what = f"Under {', '.join(board.only)} only" if board.only else "Worst case"
            where = f"{board.model}, {board.profile}"
            bars, points = (table_of(scored) for _ in range(2))
            logged[f"{board.group}/worst_case"] = wandb.plot.bar(bars, "defense", "recovered", f"{what}: {where}")
            logged[f"{board.group}/against_size"] = wandb.plot.scatter(
                points, "secured_fraction", "recovered", f"{what}, against secured size: {where}"
            )
    with destination.start(LEADERBOARD, LEADERBOARD, matrix, {"groups": [b.group for b in found.boards]}) as run:
        run.log(logged)
    return run
