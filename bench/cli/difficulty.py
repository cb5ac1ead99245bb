"""`bench difficulty`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from bench.cli import options as o


@o.takes(
    "profile",
    "model",
    "device",
    "dtype",
    "chat_template",
    "queries",
    "columns",
    "data_dir",
    "assignments",
    "plugins",
    *o.STORAGE,
)
def difficulty(
    given: o.Given,
    epsilon: Annotated[list[float] | None, Option(help="Repeats. By default 0.01, 0.05, 0.1 and 0.2.")] = None,
    samples: Annotated[int | None, Option(help="Samples that DD is measured on. By default solid's.")] = None,
    seed: Annotated[list[int] | None, Option(help="The draws to average. Repeats. By default 20, 42, 1234.")] = None,
    init: Annotated[str | None, Option(help="How matrices are drawn: xavier (the default) or model.")] = None,
    stride: Annotated[int | None, Option(help="Layers between the points measured. By default a fifth.")] = None,
    width: Annotated[int | None, Option(help="Layers in each placement. By default 1.")] = None,
    noise: Annotated[float | None, Option(help="The deviation for error amplification. By default 0.01.")] = None,
    plots: Annotated[Path | None, Option(help="Where plots go. By default difficulty/ in the results folder.")] = None,
    as_json: o.Json = False,
) -> None:
    """Measure how hard each choice of layers is to distil, and how well that predicts the stored results."""
    from bench.report import formats
    from bench.report.progress import ProgressBars
    from bench.studies.difficulty.plots import plot_difficulty
    from bench.studies.difficulty.study import difficulty
    from bench.studies.difficulty.terminal import print_difficulty

    given.update(o.without_unset({"epsilons": epsilon, "samples": samples, "seeds": seed, "init": init}))
    given.update(o.without_unset({"stride": stride, "width": width, "noise": noise}))
    found = difficulty(observers=[ProgressBars()], **given)
    print(found.model_dump_json()) if as_json else print_difficulty(found, formats.console())
    for path in plot_difficulty(found, plots or given["out"] / "difficulty"):
        print(f"Wrote {path}", file=sys.stderr)
