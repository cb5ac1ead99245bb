"""`bench recommend`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from bench.cli import options as o


def recommend(
    model: Annotated[str, Option(help="Yours: a hub id, a folder, or a PEFT adapter.")],
    enclave_mb: Annotated[float, Option(help="The megabytes that your trusted hardware holds.")],
    output: Annotated[Path | None, Option(help="The report. By default recommendation.html in --out.")] = None,
    threat: o.Threat = None,
    profile: o.Profile = None,
    seed: o.Seeds = None,
    base: o.Base = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    chat_template: o.ChatTemplate = False,
    tasks: o.Tasks = None,
    limit: o.Limit = None,
    queries: o.Queries = None,
    eval_data: o.EvalData = None,
    columns: o.Columns = None,
    data_dir: o.DataDir = None,
    query_tokens: o.QueryTokens = None,
    flops: o.Flops = None,
    assignments: o.Set = None,
    plugin: o.Plugins = None,
    out: o.Out = o.RESULTS,
    wandb: o.Wandb = None,
    force: o.Force = False,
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

    report = output or out / "recommendation.html"
    if report.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report is a web page, so --output must end in .html, as {report.name} doesn't.")
    found = recommend(
        enclave_mb=enclave_mb,
        out=out,
        data_dir=data_dir,
        plugins=plugin or (),
        force=force,
        threat=threat or (),
        observers=[WandbRuns(out, wandb), ProgressBars()],
        **o.settings(
            assignments,
            model=model,
            profile=profile,
            seeds=seed,
            base=base,
            device=device,
            dtype=dtype,
            chat_template=chat_template,
            tasks=tasks,
            limit=limit,
            queries=queries,
            eval_data=eval_data,
            columns=columns,
            query_tokens=query_tokens,
            flops=flops,
        ),
    )
    print(found.model_dump_json()) if as_json else print_recommendation(found, formats.console())
    write_text(report, as_html(found), "Choose another --output. All cells are stored.")
    print(f"Wrote {report}", file=sys.stderr)
    if any(record.status == "failed" for record in found.records):
        raise Exit(1)
