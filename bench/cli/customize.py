"""`bench customize`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from bench.cli import options as o
from bench.cli.run import exit_if_failed, print_records


@o.takes("profile", "seeds", *o.MODEL, *o.SCORING, "unsafe_no_sandbox", "assignments", "plugins", *o.STORAGE)
def customize(
    given: o.Given,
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
    wandb: o.Wandb = None,
    as_json: o.Json = False,
) -> None:
    """Fine-tune what each defense leaves public, and show the gain beside that with no defense."""
    from bench.report.progress import ProgressBars
    from bench.report.wandb.observers import WandbRuns
    from bench.runner.specs import parse_values
    from bench.studies.customization.customize import customize

    params = {**parse_values(",".join(param or [])), **({"method": method.lower()} if method else {})}
    given.update(o.without_unset({"judge": judge}))
    observers = [WandbRuns(given["out"], wandb), ProgressBars()]
    records = customize(defense or (), domain or (), data=data, params=params, observers=observers, **given)
    print_records(records, given["out"], as_json)
    exit_if_failed(records)
