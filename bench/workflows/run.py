"""Running a matrix of cells."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from bench.api.registry import Registry
from bench.metrics.comparison import compared
from bench.ranking.old_formats import upgraded
from bench.records.local_commands import save_local_command
from bench.records.schema import Record
from bench.records.store import Store
from bench.runner.auto import Turns
from bench.runner.callbacks import Callbacks, Observer
from bench.runner.cells import build_cells
from bench.runner.executors.choice import ExecutorName, open_executor
from bench.runner.games.replicas import check_saved
from bench.runner.model_setup import ModelSetup, data_folder
from bench.runner.provenance import local_command
from bench.runner.refusals import Refusals
from bench.runner.settings import read_config, tidy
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
    `settings` are those of a config file (`model`, `profile`, `seeds`, `limit`, ...), and win over `config`'s.
    Wrong input raises `InputError` before any cell runs. A cell that goes wrong is a record with the status `failed`.
    If some of a config's models are refused, the others run, and the `InputError` that follows has their `records`.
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
        # They are read even under `force`, so that one of a later format is refused and not overwritten.
        stored = {cell.id: record for cell in cells if (record := store.result(cell.id, cell.code))}
        # A record holds no weights, so a replica that is to be saved is trained again.
        records = {} if force or save_replica else stored
        turns, replicas = Turns(cells, records), Path(save_replica).expanduser() if save_replica else None
        wanted = [cell for cell in cells if not turns.needless(cell)]
        pending = runner.agree(cells, [cell for cell in wanted if cell.id not in records])
        for cell in wanted if runner.reports else ():
            if words := local_command(cell, data_dir):
                save_local_command(store.folder, cell.id, words)
        callbacks.emit("planned", pending, len(wanted) - len(pending))
        made: dict[str, Record] = {}  # Under torchrun, only these are the same in every process.
        for record in runner.run(pending, made, callbacks, replicas, check_fit, refusals):
            records[record.id] = made[record.id] = record
            callbacks.emit("finished", record)
        ran = [records[cell.id] for cell in cells if cell.id in records and not turns.needless(cell)]
        callbacks.emit("completed", ran)
        if replicas and runner.reports:
            check_saved(replicas, ran)
    return refusals.conclude(compared(ran, upgraded(store.records())) if runner.reports else [])


def matrix_flags(
    defenses: Spec | Sequence[Spec], attacks: Spec | Sequence[Spec], settings: dict[str, Any]
) -> dict[str, Any]:
    named = {key: specs for key, specs in (("defenses", defenses), ("attacks", attacks)) if specs}
    return {**tidy(settings, "the arguments"), **named}
