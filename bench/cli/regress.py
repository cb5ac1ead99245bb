"""`bench regress`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from bench.cli import options as o
from bench.common.files import DEFAULT_RESULTS


@o.takes("data_dir", "plugins")
def regress(
    given: o.Given,
    config: Annotated[str | None, Option(help="Your own matrix. By default the nightly one.")] = None,
    baseline: Annotated[Path | None, Option(help="Its baseline file.")] = None,
    update: Annotated[bool, Option("--update", help="Accept the results as the new baseline.")] = False,
    calibrate: Annotated[
        str | None, Option(help="Widen the tolerances by this run of unchanged code.", metavar="CONDITIONS")
    ] = None,
    defense: Annotated[list[str] | None, Option(help="Run only these of the matrix. Repeats.")] = None,
    attack: Annotated[list[str] | None, Option(help="Run only these of the matrix. Repeats.")] = None,
    model: Annotated[str | None, Option(help="Run only this model of the matrix.")] = None,
    out: o.Out = DEFAULT_RESULTS / "regress",
    wandb: o.Wandb = None,
    as_json: o.Json = False,
    per_cell: Annotated[
        bool, Option("--per-cell", help="With --calibrate, widen only the cells that ran, not their attacks.")
    ] = False,
) -> None:
    """Run a matrix again, and report what differs from its baseline."""
    from bench.report import formats
    from bench.report.progress import ProgressBars
    from bench.report.terminal.checks import print_regression, regression_json
    from bench.report.wandb.observers import WandbNights
    from bench.workflows.regress.nightly import regress

    found = regress(
        defense or (),
        attack or (),
        config=config,
        baseline=baseline,
        update=update,
        calibrate=calibrate,
        per_cell=per_cell,
        out=out,
        observers=[WandbNights(out, wandb), ProgressBars()],
        **o.without_unset({**given, "model": model}),
    )
    print(json.dumps(regression_json(found))) if as_json else print_regression(found, formats.console())
    if not found.passed:
        raise Exit(1)
