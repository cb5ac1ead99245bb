"""`bench recommend`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from bench.cli import options as o


@o.takes(
    "profile", "seeds", *o.MODEL[1:], *o.SCORING, "queries", *o.BUDGET, *o.SCALE, "assignments", "plugins", *o.STORAGE
)
def recommend(
    given: o.Given,
    model: Annotated[str, Option(help="Yours: a hub id, a folder, or a PEFT adapter.")],
    enclave_mb: Annotated[float, Option(help="The megabytes that your trusted hardware holds.")],
    output: Annotated[Path | None, Option(help="The report. By default recommendation.html in --out.")] = None,
    threat: o.Threat = None,
    wandb: o.Wandb = None,
    as_json: o.Json = False,
) -> None:
    """Attack every defense that fits your enclave, and say whether one is safe to ship."""
    from bench.common.errors import InputError
    from bench.common.files import write_text
    from bench.report import formats
    from bench.report.progress import ProgressBars
    from bench.report.recommendation import as_html, print_recommendation
    from bench.report.wandb.observers import WandbRuns
    from bench.workflows.recommend.recommend import recommend

    report = output or given["out"] / "recommendation.html"
    if report.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report is a web page, so --output must end in .html, as {report.name} doesn't.")
    given.update(model=model, enclave_mb=enclave_mb, threat=threat or ())
    found = recommend(observers=[WandbRuns(given["out"], wandb), ProgressBars()], **given)
    print(found.model_dump_json()) if as_json else print_recommendation(found, formats.console())
    write_text(report, as_html(found), "Choose another --output. All cells are stored.")
    print(f"Wrote {report}", file=sys.stderr)
    if any(record.status == "failed" for record in found.records):
        raise Exit(1)
