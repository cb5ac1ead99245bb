"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

_MODEL, _DATA, _BUDGET, SCALE = "Model", "Data", "Budget", "Scale"

Specs = Annotated[list[str] | None, Option(help="NAME, NAME:key=value,... or all. Repeats.")]
Model = Annotated[str | None, Option(help="A hub id, a folder, or a PEFT adapter.", rich_help_panel=_MODEL)]
Attacks = Annotated[list[str] | None, Option(help="NAME, NAME:key=value,..., all or auto. Repeats.")]
Base = Annotated[str | None, Option(help="The public model it was tuned from.", rich_help_panel=_MODEL)]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1. By default a GPU, if any.", rich_help_panel=_MODEL)]
Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16.", rich_help_panel=_MODEL)]
ChatTemplate = Annotated[
    bool, Option("--chat-template", help="Put queries and items in the model's chat format.", rich_help_panel=_MODEL)
]
Tasks = Annotated[
    list[str] | None, Option(help="lm-eval task names or task files, with commas between.", rich_help_panel=_DATA)
]
Limit = Annotated[
    str | None, Option(help="Score a fixed sample of N items a task.", metavar="N", rich_help_panel=_DATA)
]
Queries = Annotated[str | None, Option(help="A query mix's name, or your file.", rich_help_panel=_DATA)]
EvalData = Annotated[str | None, Option(help="Your file, to score on.", rich_help_panel=_DATA)]
Columns = Annotated[
    list[str] | None,
    Option(
        help="Your files' column names, as prompt=NAME,answer=NAME. Repeats.",
        metavar="ROLE=NAME",
        rich_help_panel=_DATA,
    ),
]
DataDir = Annotated[Path | None, Option(help="The data folder; also BENCH_DATA_DIR.", rich_help_panel=_DATA)]
CodeJudge = Annotated[str | None, Option(help="What runs code tasks: builtin or bigcode.", rich_help_panel=_DATA)]
NoSandbox = Annotated[
    bool, Option("--unsafe-no-sandbox", help="Run generated code where bubblewrap is missing.", rich_help_panel=_DATA)
]
QueryTokens = Annotated[str | None, Option(help="Cap on queries.", metavar="N", rich_help_panel=_BUDGET)]
Flops = Annotated[float | None, Option(help="Cap on the attacker's compute.", rich_help_panel=_BUDGET)]
Threat = Annotated[
    list[str] | None,
    Option(
        help="What verdicts assume a customer can spend: H100 arithmetic, such as 10min (by default 1h). "
        "Give it again to limit query tokens, such as 10M."
    ),
]
Profile = Annotated[str | None, Option(help="quick (the default), standard, offline, nightly or paper.")]
Set = Annotated[list[str] | None, Option("--set", help="Any config setting. Repeats.", metavar="NAME=VALUE")]
Plugins = Annotated[list[Path] | None, Option("--plugin", help="A .py file of defenses or attacks. Repeats.")]
Seeds = Annotated[list[int] | None, Option(help="Repeats.")]
Wandb = Annotated[Literal["online", "offline", "off"] | None, Option(help="By default online if logged in.")]
Executor = Annotated[Literal["local", "ray"], Option(help="Where cells run.", rich_help_panel=SCALE)]
Shards = Annotated[int, Option(help="Spread each cell over this many devices.", metavar="N", rich_help_panel=SCALE)]
Out = Annotated[Path, Option(help="The results folder.")]
Force = Annotated[bool, Option("--force", help="Compute again what is stored.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

RESULTS = Path("results")


def settings(assignments: list[str] | None, **flags: Any) -> dict[str, Any]:
    """The flags that were given, as config settings."""
    from bench.runner.settings import tidy
    from bench.runner.specs import parse_values

    assigned = tidy(parse_values(",".join(assignments or [])), "--set")
    if flags.get("tasks"):
        flags["tasks"] = ",".join(flags["tasks"])
    return {**assigned, **{name: value for name, value in flags.items() if value is not None and value is not False}}
