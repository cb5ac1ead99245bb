"""Running a matrix of cells."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from bench.api.record import Record
from bench.api.registry import Registry
from bench.runner.config import read_config, tidy
from bench.runner.events import Audience, Observer
from bench.runner.plan import Cell, plan
from bench.runner.setup import Setup, data_folder
from bench.runner.specs import Spec
from bench.runner.store import Store
from bench.scoring.comparison import compared


def run(
    defenses: Spec | Sequence[Spec] = (),
    attacks: Spec | Sequence[Spec] = (),
    *,
    config: str | Path | None = None,
    out: str | Path = "results",
    data_dir: str | Path | None = None,
    plugins: Iterable[str | Path] = (),
    force: bool = False,
    save_replica: str | Path | None = None,
    unsafe_no_sandbox: bool = False,
    observers: Sequence[Observer] = (),
    **settings: Any,
) -> list[Record]:
    """Run every attack against every defense, and return a record for each cell.

    `settings` are those of a config file (`model`, `profile`, `seeds`, `limit`, ...), and win over `config`'s.
    Wrong input raises `InputError` before any cell runs. A cell that goes wrong is a record with the status `failed`.
    """
    flags = tidy(settings, "the arguments")
    flags.update({key: specs for key, specs in (("defenses", defenses), ("attacks", attacks)) if specs})
    store = Store(out, refresh=force)
    chosen, registry, data = read_config(config) if config else {}, Registry(plugins), data_folder(data_dir)
    store.prepare()
    open_setup = partial(Setup, data=data, store=store, unsandboxed=unsafe_no_sandbox)
    cells = plan(chosen, flags, registry, open_setup, Path(config or "matrix").stem)
    stored = {cell.id: store.get(cell.id) for cell in cells}
    records = {
        cell.id: record
        for cell in cells
        if (record := stored[cell.id]) and record.code == cell.code and record.status != "failed"
    }
    # A record holds no weights, so a replica that is to be saved is trained again.
    pending = [cell for cell in cells if force or save_replica or cell.id not in records]
    audience = Audience(observers)
    try:
        if pending:
            folder = Path(save_replica).expanduser() if save_replica else None
            records.update(_execute(pending, len(cells) - len(pending), records, store, audience, folder))
        else:
            audience.tell("planned", [], len(cells))
        audience.tell("completed", [records[cell.id] for cell in cells])
    finally:
        audience.tell("closed")
    others = store.records()
    return [compared(records[cell.id], others) for cell in cells]


def _execute(
    cells: list[Cell], stored: int, earlier: dict[str, Record], store: Store, audience: Audience, replicas: Path | None
) -> dict[str, Record]:
    # These import most of torch and transformers, which a run that is wholly stored does without.
    from bench.runner.cell import run_cell
    from bench.runner.corpus import Corpus
    from bench.runner.preflight import check_cell, check_empty
    from bench.runner.workbench import Workbench

    audience.tell("planned", cells, stored)
    corpora = {setup: Corpus(setup) for setup in dict.fromkeys(cell.setup for cell in cells)}
    for cell in cells:
        check_cell(cell, corpora[cell.setup])
    if replicas:
        check_empty(replicas, "--save-replica")
    records = {}
    for setup, group in groupby(cells, key=lambda cell: cell.setup):
        bench = None
        for cell in group:
            bench = bench or Workbench(setup, corpora[setup], audience)
            audience.tell("started", cell)
            name = f"{cell.defense.name}_{cell.attack.name}_{cell.id}" if len(cells) > 1 else ""
            records[cell.id] = record = run_cell(cell, bench, replicas and replicas / name)
            # A result is worth more than a later failure of the same code, such as running out of memory.
            if record.status != "failed" or cell.id not in earlier:
                store.put(record)
            audience.tell("finished", record)
            if record.status != "ok" and not bench.intact:
                bench = None
    return records
