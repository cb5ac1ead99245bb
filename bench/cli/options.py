"""The flags that several commands share. Each is declared once, and a command names those that it takes."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from bench.common.files import DEFAULT_RESULTS

MODEL = ("model", "base", "device", "dtype", "chat_template")
SCORING = ("tasks", "limit", "eval_data", "columns", "data_dir")
BUDGET = ("budget", "query_tokens", "flops")
SCALE = ("executor", "shards")
STORAGE = ("out", "force")
"""Groups of flags, which commands usually take together."""


def _flag(kind: Any, help: str, *names: str, panel: str | None = None, metavar: str | None = None) -> Any:
    return Annotated[kind, Option(*names, help=help, rich_help_panel=panel, metavar=metavar)]


# Flags that a command reads itself.
Specs = Annotated[list[str] | None, Option(help="NAME, NAME:key=value,... or all. Repeats.")]
Wandb = Annotated[Literal["online", "offline", "off"] | None, Option(help="By default online if logged in.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Out = Annotated[Path, Option(help="The results folder.")]
Threat = Annotated[
    list[str] | None,
    Option(
        help="What verdicts assume a customer can spend: H100 arithmetic, such as 10min (by default 1h). "
        "Give it again to limit query tokens, such as 10M."
    ),
]

# Flags that are passed on to the command's Python function, by the name of its argument.
_FLAGS = {
    "profile": _flag(str | None, "quick (the default), standard, offline, nightly or paper."),
    "seeds": _flag(list[int] | None, "Repeats.", "--seed"),
    "model": _flag(str | None, "A hub id, a folder, or a PEFT adapter.", panel="Model"),
    "base": _flag(str | None, "The public model it was tuned from.", panel="Model"),
    "device": _flag(str | None, "Such as cpu or cuda:1. By default a GPU, if any.", panel="Model"),
    "dtype": _flag(str | None, "float32, bfloat16 or float16.", panel="Model"),
    "chat_template": _flag(bool, "Put queries and items in the model's chat format.", "--chat-template", panel="Model"),
    "tasks": _flag(list[str] | None, "lm-eval task names or task files, with commas between.", panel="Data"),
    "limit": _flag(str | None, "Score a fixed sample of N items a task.", panel="Data", metavar="N"),
    "queries": _flag(str | None, "A query mix's name, or your file.", panel="Data"),
    "eval_data": _flag(str | None, "Your file, to score on.", panel="Data"),
    "columns": _flag(
        list[str] | None,
        "Your files' column names, as prompt=NAME,answer=NAME. Repeats.",
        panel="Data",
        metavar="ROLE=NAME",
    ),
    "data_dir": _flag(Path | None, "The data folder; also BENCH_DATA_DIR.", panel="Data"),
    "code_judge": _flag(str | None, "What runs code tasks: builtin or bigcode.", panel="Data"),
    "unsafe_no_sandbox": _flag(
        bool, "Run generated code where bubblewrap is missing.", "--unsafe-no-sandbox", panel="Data"
    ),
    "budget": _flag(
        list[str] | None,
        "What an attack may spend: H100 arithmetic, such as 30s, or query tokens, such as 1M. Repeats. "
        "The attack auto climbs to the largest.",
        panel="Budget",
        metavar="TIME|N",
    ),
    "query_tokens": _flag(
        str | None, "Cap on queries. It can go with a --budget of time.", panel="Budget", metavar="N"
    ),
    "flops": _flag(float | None, "Cap on the attacker's compute. It can go with a --budget of tokens.", panel="Budget"),
    "executor": _flag(Literal["local", "ray"], "Where cells run.", panel="Scale"),
    "shards": _flag(int, "Spread each cell over this many devices.", panel="Scale", metavar="N"),
    "assignments": _flag(list[str] | None, "Any config setting. Repeats.", "--set", metavar="NAME=VALUE"),
    "plugins": _flag(list[Path] | None, "A .py file of defenses or attacks. Repeats.", "--plugin"),
    "out": Out,
    "force": _flag(bool, "Compute again what is stored.", "--force"),
}
_DEFAULTS = {
    "chat_template": False,
    "unsafe_no_sandbox": False,
    "executor": "local",
    "shards": 1,
    "out": DEFAULT_RESULTS,
    "force": False,
}

Given = dict[str, Any]
"""The shared flags that have a value, as keyword arguments for the command's Python function."""


def takes(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command these shared flags. Their values arrive together as its first argument, a `Given`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def with_flags(**values: Any) -> None:
            command(_given({name: values.pop(name) for name in names}), **values)

        keyword = inspect.Parameter.KEYWORD_ONLY
        _, *own = inspect.signature(command).parameters.values()
        shared = [inspect.Parameter(n, keyword, default=_DEFAULTS.get(n), annotation=_FLAGS[n]) for n in names]
        # Typer reads the flags from the signature and the annotations.
        with_flags.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *shared]}
        return with_flags

    return decorate


def _given(flags: dict[str, Any]) -> Given:
    """The flags that have a value, over the settings of `--set`."""
    assigned = {}
    if assignments := flags.pop("assignments", None):
        from bench.runner.settings import normalise_settings
        from bench.runner.specs import parse_values

        assigned = normalise_settings(parse_values(",".join(assignments)), "--set")
    if flags.get("tasks"):
        flags["tasks"] = ",".join(flags["tasks"])
    return {**assigned, **without_unset(flags)}


def without_unset(values: dict[str, Any]) -> Given:
    """Leave out each flag that was not given, so that a config's value or the default applies."""
    return {name: value for name, value in values.items() if value is not None and value is not False}
