"""`bench run`: builds a matrix of cells, checks them, and runs those that have no stored result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bench.api.registry import Registry
from bench.common import distributed
from bench.common.files import check_empty
from bench.metrics.comparison import compared
from bench.ranking.old_formats import upgraded
from bench.records.local_commands import save_local_command
from bench.records.schema import Record
from bench.records.store import Store
from bench.runner.auto import needless_cells
from bench.runner.callbacks import Callbacks, Observer
from bench.runner.cells import Cell, build_cells
from bench.runner.executors.base import Executor
from bench.runner.executors.choice import ExecutorName, open_executor
from bench.runner.games.replicas import check_saved
from bench.runner.model_setup import ModelSetup, data_folder
from bench.runner.provenance import local_command
from bench.runner.refusals import Refusals
from bench.runner.scheduler import run_cells
from bench.runner.settings import normalise_settings, read_config
from bench.runner.specs import Spec

if TYPE_CHECKING:
    from bench.runner.corpus import Corpus
    from bench.runner.loaded_victim import LoadedVictim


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
    _loaded: LoadedVictim | None = None,  # Another workflow may hand over a victim that it has already loaded.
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
        # Records are read even under `force`, so that one of a later format raises an error and is not overwritten.
        stored = {cell.id: record for cell in cells if (record := store.result(cell.id, cell.code))}
        # A record holds no weights, so a replica that is to be saved is trained again.
        records = {} if force or save_replica else stored
        replicas = Path(save_replica).expanduser() if save_replica else None
        wanted = _without_needless(cells, records)
        pending = runner.agree(cells, [cell for cell in wanted if cell.id not in records])
        for cell in wanted if runner.reports else ():
            if words := local_command(cell, data_dir):
                save_local_command(store.folder, cell.id, words)
        callbacks.emit("planned", pending, len(wanted) - len(pending))
        corpora, runnable = _check_cells(pending, runner, check_fit, refusals)
        if runnable:
            if replicas and runner.reports:
                check_empty(replicas, "--save-replica")
            runner.prepare(runnable, corpora, _replica_folders(pending, replicas), _loaded)
            # Every rank of torchrun goes by rank 0's records, so that all skip the same cells.
            done, to_run = distributed.broadcast(records), set(runnable)
            records |= run_cells([cell for cell in cells if cell in to_run or cell.id in done], runner, callbacks, done)
        ran = [records[cell.id] for cell in _without_needless(cells, records) if cell.id in records]
        callbacks.emit("completed", ran)
        if replicas and runner.reports:
            check_saved(replicas, ran)
    return refusals.conclude(compared(ran, upgraded(store.records())) if runner.reports else [])


def _without_needless(cells: list[Cell], records: dict[str, Record]) -> list[Cell]:
    needless = needless_cells(cells, records)
    return [cell for cell in cells if cell not in needless]


def _check_cells(
    cells: list[Cell], executor: Executor, check_fit: bool, refusals: Refusals
) -> tuple[dict[ModelSetup, Corpus], list[Cell]]:
    """Check every cell before any runs. Return the corpus of each accepted model, and the cells that can run."""
    if not cells:  # A run that is wholly stored is spared the slow imports below.
        return {}, []
    from bench.runner.corpus import Corpus
    from bench.runner.fit.memory import fitting
    from bench.runner.preflight import check_cell

    corpora, runnable = {}, []
    for setup in dict.fromkeys(cell.setup for cell in cells):
        with refusals.of(setup.settings.model):
            corpus, on_model = Corpus(setup), [cell for cell in cells if cell.setup is setup]
            for cell in on_model:
                check_cell(cell, corpus, executor.shards)
            runnable += fitting(on_model, corpus, executor.machines(), executor.shards) if check_fit else on_model
            corpora[setup] = corpus
    return corpora, runnable


def _replica_folders(cells: list[Cell], folder: Path | None) -> dict[Cell, Path]:
    """Give each cell a subfolder for its replica. A single cell gets `folder` itself."""
    if folder is None:
        return {}
    if len(cells) == 1:
        return {cells[0]: folder}
    return {cell: folder / f"{cell.defense.name}_{cell.attack.name}_{cell.id}" for cell in cells}


def matrix_flags(
    defenses: Spec | Sequence[Spec], attacks: Spec | Sequence[Spec], settings: dict[str, Any]
) -> dict[str, Any]:
    """Gather a call's defenses, attacks and settings in one dict, which has the form of a config file."""
    named = {key: specs for key, specs in (("defenses", defenses), ("attacks", attacks)) if specs}
    return {**normalise_settings(settings, "the arguments"), **named}
