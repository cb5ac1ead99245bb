"""`bench run`: builds a matrix of cells, checks them, and runs those that have no stored result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from bench.api.registry import Registry
from bench.metrics.comparison import compared
from bench.ranking.old_formats import upgraded
from bench.records.schema import Record
from bench.records.store import Store
from bench.runner.callbacks import Callbacks, Observer
from bench.runner.cells import build_cells
from bench.runner.executors.choice import ExecutorName, open_executor
from bench.runner.games.replicas import check_saved
from bench.runner.matrix import MatrixRunner
from bench.runner.model_setup import ModelSetup, data_folder
from bench.runner.refusals import Refusals
from bench.runner.settings import normalise_settings, read_config
from bench.runner.specs import Spec


def run(
    defenses: Spec | Sequence[Spec] = (),
    attacks: Spec | Sequence[Spec] = (),
    *,
    config: str | Path | dict[str, Any] | None = None,
    out: str | Path = "results",
    data_dir: str | Path | None = None,
    plugins: Iterable[str | Path] = (),
    force: bool = False,
    save_replica: str | Path | None = None,
    unsafe_no_sandbox: bool = False,
    observers: Sequence[Observer] = (),
    executor: ExecutorName = "local",
    shards: int = 1,
    check_fit: bool = True,
    **settings: Any,
) -> list[Record]:
    """Run every attack against every defense, and return a record for each cell.

    The attack `auto` stands for the standard attacks of the model's track, up to the first that recovers 90%.
    `settings` are those of a config file (`model`, `profile`, `seeds`, `budget`, ...), and win over `config`'s.
    `budget` is a time such as `"30s"`, query tokens such as `"1M"`, or a list of them. Each attack runs at each, but
    `auto` climbs from the profile's budget to the largest, and stops once the defense is broken.
    Wrong input raises `InputError` before any cell runs, unless it shows only once the model is loaded. A cell that
    goes wrong is a record with the status `failed`. If some of a config's models can't run, the others run, and the
    `InputError` that follows has their `records`.
    """
    flags = matrix_flags(defenses, attacks, settings)
    store, files = Store(out, refresh=force), [Path(file).resolve() for file in plugins]
    if isinstance(config, dict):
        chosen, name = config, "matrix"
    else:
        chosen, name = (read_config(config), Path(config).stem) if config else ({}, "matrix")
    registry, data = Registry(files), data_folder(data_dir)
    refusals = Refusals(several="model" not in flags and len(chosen.get("models", ())) > 1)
    store.prepare()
    with ExitStack() as stack:
        runner = stack.enter_context(open_executor(executor, store, files, shards))
        callbacks = Callbacks(observers if runner.reports else ())
        stack.callback(callbacks.emit, "closed")
        callbacks.emit("opened")
        open_setup = partial(ModelSetup, data=data, store=store, unsandboxed=unsafe_no_sandbox, choose=runner.device)
        cells = build_cells(chosen, flags, registry, open_setup, name, refusals)
        if not cells:
            return refusals.conclude([])
        replicas = Path(save_replica).expanduser() if save_replica else None
        matrix = MatrixRunner(runner, callbacks, data_dir, refusals, check_fit, replicas)
        matrix.run(cells, matrix.pending(cells))
        ran = matrix.results(cells)
        callbacks.emit("completed", ran)
        if replicas and runner.reports:
            check_saved(replicas, ran)
    return refusals.conclude(compared(ran, upgraded(store.records())) if runner.reports else [])


def matrix_flags(
    defenses: Spec | Sequence[Spec], attacks: Spec | Sequence[Spec], settings: dict[str, Any]
) -> dict[str, Any]:
    """Gather a call's defenses, attacks and settings in one dict, which has the form of a config file."""
    named = {key: specs for key, specs in (("defenses", defenses), ("attacks", attacks)) if specs}
    return {**normalise_settings(settings, "the arguments"), **named}
