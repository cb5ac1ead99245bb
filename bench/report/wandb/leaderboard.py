"""Logs a leaderboard as one W&B run, and publishes a W&B Report that shows it."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from bench.ranking.board import Leaderboard
from bench.records.tracks import TRACKS
from bench.report.leaderboard import wording
from bench.report.leaderboard.documents import as_markdown
from bench.report.leaderboard.page import as_html, as_picture_page, chart_of
from bench.report.leaderboard.victims import VictimCosts, victims_of
from bench.report.wandb import cells
from bench.report.wandb.destination import Destination, required_destination, table_of, wandb_errors

JOB = "leaderboard"
TITLE = "semiopen-bench leaderboard"


def _tables(found: Leaderboard) -> dict[str, list[dict[str, Any]]]:
    """Return the rows of the leaderboard's non-empty tables, by the key that each is logged under."""
    frames = {
        "overview": found.to_frame("victim"),
        "ranking": found.to_frame(),
        "curves": found.to_frame("curve"),
        "cells": found.to_frame("attack"),
        "games": found.to_frame("game"),
    }
    # To W&B a NaN is a number, and only None is an empty cell.
    return {name: f.astype(object).where(f.notna(), None).to_dict("records") for name, f in frames.items() if len(f)}


def _pictures(found: Leaderboard) -> dict[str, VictimCosts]:
    """Return the victims that have a picture of costs, by the key that it is logged under."""
    drawn = filter(chart_of, victims_of(found))
    return {f"cost_of_a_copy/{number}": victim for number, victim in enumerate(drawn, 1)}


def log_leaderboard(destination: Destination, found: Leaderboard, matrix: str | None = None) -> Any:
    """Log the leaderboard's pictures, tables and page as one W&B run, and return the finished run."""
    import wandb

    tables = _tables(found)
    logged = {name: table_of(rows) for name, rows in tables.items()}
    # W&B's own line plots can't draw steps or the half, and `wandb.Image` needs Pillow, so each picture is a page.
    pages = {key: as_picture_page(victim) for key, victim in _pictures(found).items()} | {"page": as_html(found)}
    logged |= {key: wandb.Html(page, inject=False, data_is_not_path=True) for key, page in pages.items()}
    with destination.start(JOB, JOB, matrix, {"groups": [b.group for b in found.boards]}) as run:
        run.log(logged)
        cells.tag(run, [(row["track"], row["verdict"]) for row in tables.get("overview", [])])
    return run


def log_leaderboard_run(found: Leaderboard, out: str | Path, mode: Literal["online", "offline"]) -> Any:
    destination = required_destination(out, mode, "Uploading a leaderboard")
    with wandb_errors("take the leaderboard"):
        return log_leaderboard(destination, found)


def publish(found: Leaderboard, out: str | Path = "results") -> str:
    """Log the leaderboard as a run, save a Report around it, and return the Report's address.

    A project has one such Report, known by its title. Publishing again replaces its content, so its address stays.
    """
    run = log_leaderboard_run(found, out, "online")
    with wandb_errors("publish the Report"):
        report = build_report(found, run.entity, run.project, run.id)
        report.id = _published_id(run.entity, run.project)
        return str(report.save().url)


def _published_id(entity: str, project: str) -> str:
    """Return the id of the project's newest Report with our title, or "" so that saving creates one."""
    import wandb

    ours = [report for report in wandb.Api().reports(f"{entity}/{project}") if report.display_name == TITLE]
    return str(max(ours, key=lambda report: report.created_at).id) if ours else ""


def build_report(found: Leaderboard, entity: str, project: str, run_id: str) -> Any:
    """Build a W&B Report that opens with a picture of costs, and then has the leaderboard and its cells' runs."""
    import wandb_workspaces.reports.v2 as wr
    from wandb_workspaces import expr

    def grid(name: str, filters: list[Any], panels: list[Any]) -> Any:
        return wr.PanelGrid(runsets=[wr.Runset(entity, project, name, filters=expr.And(*filters))], panels=panels)

    def row(number: int, height: int = 8) -> Any:
        return wr.Layout(x=0, y=number * height, w=24, h=height)

    def pictures(keys: list[str]) -> list[Any]:
        panels = [
            wr.MediaBrowser(title=victims[key].label, media_keys=[key], num_columns=1, layout=row(number, 16))
            for number, key in enumerate(keys)
        ]
        return [grid("Leaderboard", this_run, panels)] if panels else []

    victims, this_run = _pictures(found), [expr.Metric("ID") == run_id]
    tables = [wr.WeavePanelSummaryTable(table_name=name, layout=row(n)) for n, name in enumerate(_tables(found))]
    blocks = [
        *pictures(list(victims)[:1]),
        wr.MarkdownBlock(as_markdown(found, folded=False)),
        wr.H1("Pictures and tables"),
        *pictures(list(victims)[1:]),
        grid("Leaderboard", this_run, tables),
    ]
    for board in found.boards:
        figure, title = TRACKS[board.track].figure, wording.figure_name(board).capitalize()
        panels = [
            wr.ScatterPlot(
                title=f"{title} against the attacker's FLOPs",
                x=wr.SummaryMetric("cost/flops"),
                y=wr.SummaryMetric(figure),
                log_x=True,
                layout=row(0),
            ),
            wr.ScatterPlot(
                title=f"{title} against secured parameters",
                x=wr.SummaryMetric("price/secured_parameters"),
                y=wr.SummaryMetric(figure),
                layout=row(1),
            ),
            wr.LinePlot(title="Training loss", x="train/flops", y=["train/loss"], log_y=True, layout=row(2)),
        ]
        # Filter by id, because wandb-workspaces rewrites the key `group` to `Group`, which no run's config has.
        ids = [id for defense in board.rows for result in defense.results for id in result.ids]
        own = [expr.Metric("JobType") == cells.JOB, expr.Config("id").isin(ids)]
        blocks += [wr.H1(f"Cells: {board.model}, {board.profile}"), grid("Cells", own, panels)]
    return wr.Report(
        entity=entity,
        project=project,
        title=TITLE,
        description="What it costs a customer to copy a partly secured model.",
        blocks=blocks,
        width="fluid",
    )
