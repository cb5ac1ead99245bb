"""A leaderboard as a W&B Report."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from bench.ranking.board import Leaderboard
from bench.report.leaderboard.documents import as_markdown
from bench.report.wandb import cells
from bench.report.wandb.boards import log_leaderboard, tables_of
from bench.report.wandb.destination import choose_destination, need_login, reaching


def log_leaderboard_run(found: Leaderboard, out: str | Path, mode: Literal["online", "offline"]) -> Any:
    if mode == "online":
        need_login("Uploading a leaderboard")
    destination = choose_destination(out, mode, private=False)
    assert destination
    with reaching("take the leaderboard"):
        return log_leaderboard(destination, found)


def publish(found: Leaderboard, out: str | Path = "results") -> str:
    """Log the leaderboard as a run, save a Report around it, and return the Report's address."""
    run = log_leaderboard_run(found, out, "online")
    with reaching("publish the Report"):
        return str(build_report(found, run.entity, run.project, run.id).save().url)


def build_report(found: Leaderboard, entity: str, project: str, run_id: str) -> Any:
    """Its text stands alone. Its panels show the leaderboard's run, and those of its cells that the project has."""
    import wandb_workspaces.reports.v2 as wr
    from wandb_workspaces import expr

    def grid(name: str, filters: list[Any], panels: list[Any]) -> Any:
        return wr.PanelGrid(runsets=[wr.Runset(entity, project, name, filters=expr.And(*filters))], panels=panels)

    def row(number: int, height: int = 8) -> Any:
        return wr.Layout(x=0, y=number * height, w=24, h=height)

    tables = [wr.WeavePanelSummaryTable(table_name=name, layout=row(n)) for n, name in enumerate(tables_of(found))]
    blocks = [
        wr.MarkdownBlock(as_markdown(found)),
        wr.H1("Tables"),
        grid("Leaderboard", [expr.Metric("ID") == run_id], tables),
    ]
    for board in found.boards:
        panels = [
            wr.BarPlot(title="Recovered", metrics=[wr.SummaryMetric("recovered")], max_bars_to_show=100, layout=row(0)),
            wr.ScatterPlot(
                title="Recovered against secured parameters",
                x=wr.SummaryMetric("price/secured_parameters"),
                y=wr.SummaryMetric("recovered"),
                layout=row(1),
            ),
            wr.LinePlot(title="Training loss", x="train/flops", y=["train/loss"], log_y=True, layout=row(2)),
        ]
        # Not by `group`: wandb-workspaces rewrites that key to `Group`, which no run's config has.
        ids = [id for defense in board.rows for result in defense.results for id in result.ids]
        own = [expr.Metric("JobType") == cells.JOB, expr.Config("id").isin(ids)]
        blocks += [wr.H1(f"Cells: {board.model}, {board.profile}"), grid("Cells", own, panels)]
    return wr.Report(
        entity=entity,
        project=project,
        title="semiopen-bench leaderboard",
        description="How much of a partly secured model its customer can copy.",
        blocks=blocks,
        width="fluid",
    )
