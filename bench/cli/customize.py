"""`bench customize`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from bench.cli import options as o
from bench.cli.run import finish


def customize(
    defense: o.Specs = None,
    domain: Annotated[
        list[str] | None, Option(help="code, math, medical, finance, law, alignment or all. Repeats.")
    ] = None,
    data: Annotated[Path | None, Option(help="Your file, to train on.")] = None,
    method: Annotated[
        str | None, Option(help="full, lora or qlora. By default the paper's for the model's size.")
    ] = None,
    param: Annotated[list[str] | None, Option(help="Such as lr=1e-4,epochs=2. Repeats.", metavar="NAME=VALUE")] = None,
    judge: Annotated[str | None, Option(help="The model at OPENAI_BASE_URL that rates MT-Bench.")] = None,
    profile: o.Profile = None,
    seed: o.Seeds = None,
    model: o.Model = None,
    base: o.Base = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    chat_template: o.ChatTemplate = False,
    tasks: o.Tasks = None,
    limit: o.Limit = None,
    eval_data: o.EvalData = None,
    columns: o.Columns = None,
    data_dir: o.DataDir = None,
    unsafe_no_sandbox: o.NoSandbox = False,
    assignments: o.Set = None,
    plugin: o.Plugins = None,
    out: o.Out = o.RESULTS,
    wandb: o.Wandb = None,
    force: o.Force = False,
    as_json: o.Json = False,
) -> None:
    """Fine-tune what each defense leaves open, and show the gain beside that with no defense."""
    from bench.report.progress import ProgressBars
    from bench.report.wandb.observers import WandbRuns
    from bench.runner.specs import parse_values
    from bench.studies.customization.customize import customize

    records = customize(
        defense or (),
        domain or (),
        data=data,
        params={**parse_values(",".join(param or [])), **({"method": method.lower()} if method else {})},
        out=out,
        data_dir=data_dir,
        plugins=plugin or (),
        force=force,
        unsafe_no_sandbox=unsafe_no_sandbox,
        observers=[WandbRuns(out, wandb), ProgressBars()],
        **o.settings(
            assignments,
            profile=profile,
            seeds=seed,
            model=model,
            base=base,
            device=device,
            dtype=dtype,
            chat_template=chat_template,
            tasks=tasks,
            limit=limit,
            eval_data=eval_data,
            columns=columns,
            judge=judge,
        ),
    )
    finish(records, out, as_json)
