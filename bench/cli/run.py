"""`bench run`, `bench plan` and `bench eval`."""

import json
from collections.abc import Callable
from dataclasses import asdict
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Exit, Option

from bench.cli import options as o

if TYPE_CHECKING:
    from bench.ranking.threat import Threat
    from bench.records.schema import Record


class _Flags(NamedTuple):
    matrix: dict[str, Any]
    """The arguments that `bench.run` and `bench.forecast` share."""
    running: dict[str, Any]
    """Those that only `bench.run` takes."""
    threat: "Threat"
    wandb: o.Wandb
    as_json: bool


def _flags(
    defense: o.Specs = None,
    attack: o.Attacks = None,
    config: Annotated[str | None, Option(help="A shipped config's name, or a YAML file. Flags win over it.")] = None,
    profile: o.Profile = None,
    seed: o.Seeds = None,
    model: o.Model = None,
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
    code_judge: o.CodeJudge = None,
    unsafe_no_sandbox: o.NoSandbox = False,
    query_tokens: o.QueryTokens = None,
    flops: o.Flops = None,
    assignments: o.Set = None,
    plugin: o.Plugins = None,
    out: o.Out = o.RESULTS,
    save_replica: Annotated[Path | None, Option(help="Save the copy here, as a transformers model.")] = None,
    executor: o.Executor = "local",
    shards: o.Shards = 1,
    check_fit: Annotated[bool, Option(help="Refuse a cell that can't fit.", rich_help_panel=o.SCALE)] = True,
    threat: o.Threat = None,
    wandb: o.Wandb = None,
    force: o.Force = False,
    as_json: o.Json = False,
) -> _Flags:
    from bench.ranking.threat import parse_threat

    matrix = dict(
        defenses=defense or (),
        attacks=attack or (),
        config=config,
        out=out,
        data_dir=data_dir,
        plugins=plugin or (),
        force=force,
        unsafe_no_sandbox=unsafe_no_sandbox,
        shards=shards,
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
            queries=queries,
            eval_data=eval_data,
            columns=columns,
            code_judge=code_judge,
            query_tokens=query_tokens,
            flops=flops,
        ),
    )
    running = {"save_replica": save_replica, "executor": executor, "check_fit": check_fit}
    return _Flags(matrix, running, parse_threat(threat or ()), wandb, as_json)


def _takes_flags(command: Callable[[_Flags], None]) -> Callable[..., None]:
    """`run` and `plan` take the same flags, so that one word turns a command into its forecast."""

    @wraps(_flags)  # Typer reads the flags from this signature.
    def parsed(**given: Any) -> None:
        command(_flags(**given))

    parsed.__doc__ = command.__doc__
    return parsed


@_takes_flags
def run(flags: _Flags) -> None:
    """Run attacks against defenses, and show how much of the model each copies."""
    from bench.report.progress import ProgressBars
    from bench.report.wandb.observers import WandbRuns
    from bench.runner.refusals import ModelsRefused
    from bench.workflows import run

    observers = [WandbRuns(flags.matrix["out"], flags.wandb), ProgressBars()]
    try:
        records = run.run(**flags.matrix, **flags.running, observers=observers)
    except ModelsRefused as refused:
        if refused.records:
            _show(refused.records, flags.matrix["out"], flags.as_json, flags.threat)
        raise
    if records:  # Under torchrun, only the first process has any.
        finish(records, flags.matrix["out"], flags.as_json, flags.threat)


@_takes_flags
def plan(flags: _Flags) -> None:
    """List the cells that `run` would run, with their time, memory and disk."""
    from bench.report import formats
    from bench.report.terminal.plan import print_forecasts
    from bench.workflows.plan.forecast import forecast

    found = forecast(**flags.matrix)
    print(json.dumps(list(map(asdict, found)))) if flags.as_json else print_forecasts(found, formats.console())


def _show(records: "list[Record]", out: Path, as_json: bool, threat: "Threat | None") -> None:
    from bench.report import formats
    from bench.report.terminal.run import print_matrix
    from bench.studies.solid_paper import print_beside_paper

    if as_json:
        print(json.dumps([record.model_dump(mode="json") for record in records]))
    else:
        print_matrix(records, out, formats.console(), threat)
        print_beside_paper(records, formats.console())


def finish(records: "list[Record]", out: Path, as_json: bool, threat: "Threat | None" = None) -> None:
    from bench.records.schema import WRONG_INPUT

    _show(records, out, as_json, threat)
    if reasons := [str(record.reason) for record in records if record.status == "failed"]:
        raise Exit(2 if any(reason.startswith(WRONG_INPUT) for reason in reasons) else 1)


def evaluate(
    defense: Annotated[str | None, Option(help="Score the model as this defense serves it.")] = None,
    profile: o.Profile = None,
    seed: Annotated[int | None, Option(help="For the defense and its noise.")] = None,
    model: o.Model = None,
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
    code_judge: o.CodeJudge = None,
    unsafe_no_sandbox: o.NoSandbox = False,
    assignments: o.Set = None,
    plugin: o.Plugins = None,
    out: o.Out = o.RESULTS,
    force: o.Force = False,
    as_json: o.Json = False,
) -> None:
    """Score a model, or a defense's served model."""
    from bench.report import formats
    from bench.report.progress import ProgressBars
    from bench.report.terminal.listings import outcome_json, outcome_table
    from bench.workflows import evaluate

    results = evaluate.evaluate(
        defense=defense,
        out=out,
        data_dir=data_dir,
        plugins=plugin or (),
        force=force,
        unsafe_no_sandbox=unsafe_no_sandbox,
        observers=[ProgressBars()],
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
            queries=queries,
            eval_data=eval_data,
            columns=columns,
            code_judge=code_judge,
        ),
    )
    if as_json:
        print(json.dumps(outcome_json(results)))
    else:
        formats.console().print(outcome_table(results))
