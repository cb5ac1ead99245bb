"""`bench plan`: a matrix's cells, with what each will take."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from bench.api.plugin import Attack, Defense
from bench.api.registry import Registry
from bench.common.errors import DataUnavailable, InputError
from bench.common.files import shipped
from bench.data.mixes import read_mix
from bench.models.hardware import choose_device
from bench.models.loading.source import ModelSource, find_model
from bench.models.size import Shape
from bench.records.schema import Record
from bench.records.store import Store
from bench.runner.auto import Turns
from bench.runner.cells import Cell, cells_of, choices, plugins_of
from bench.runner.corpus import Corpus
from bench.runner.executors.choice import check_count
from bench.runner.fit.memory import Machine, estimate, misfit, outlook_of
from bench.runner.fit.outlook import Outlook
from bench.runner.model_setup import ModelSetup, data_folder, dtype_of
from bench.runner.settings import DEFAULT_PROFILE, Settings, profile_defaults, read_config, settle
from bench.runner.specs import Spec, label
from bench.workflows.plan.architectures import architecture
from bench.workflows.plan.duration import Shared, duration
from bench.workflows.plan.speed import speed_of
from bench.workflows.run import matrix_flags

log = logging.getLogger(__name__)

QUERY_LENGTH = 230
"""The mean of the paper's mix, for when the data isn't at hand."""
QUERIES = 50_000


@dataclass(frozen=True)
class Forecast:
    model: str
    defense: str
    attack: str
    seed: int
    id: str | None
    """None where the weights or the data aren't here, so that the store can't be asked."""
    state: str
    """`stored`, `resumes` (it has a checkpoint), `to run`, or `not applicable`."""
    seconds: float
    """After the cells before it, whose scores it shares."""
    memory: float
    gpu_memory: float
    """Bytes on each GPU."""
    disk: float
    declared: bool
    """False if a plugin doesn't say what it does, so that the figures are for the dearest case."""
    speed_assumed: bool
    problem: str | None
    """Why this machine can't hold it."""


def forecast(
    defenses: Spec | Sequence[Spec] = (),
    attacks: Spec | Sequence[Spec] = (),
    *,
    config: str | Path | None = None,
    out: str | Path = "results",
    data_dir: str | Path | None = None,
    plugins: Iterable[str | Path] = (),
    force: bool = False,
    unsafe_no_sandbox: bool = False,
    shards: int = 1,
    **settings: Any,
) -> list[Forecast]:
    """What `run` would do with the same arguments. It downloads no weights, and `device` need not be here."""
    check_count(shards)
    store, registry, data = Store(out, refresh=force, read_only=True), Registry(plugins), data_folder(data_dir)
    open_setup = partial(ModelSetup, data=data, store=store, unsandboxed=unsafe_no_sandbox, choose=_device, find=_find)
    found: list[Forecast] = []
    for chosen in choices(read_config(config) if config else {}, matrix_flags(defenses, attacks, settings), registry):
        settled = settle(chosen, str(chosen.get("profile") or DEFAULT_PROFILE))
        rows: list[Planned] = []
        if _has_weights(settled.model):
            try:
                rows = _identified(cells_of(chosen, registry, open_setup), store)
            except DataUnavailable as error:
                log.warning("The store can't be asked about %s: %s", settled.model, error)
        found += _forecasts(rows or list(_sketched(chosen, settled, registry)), store, shards, started=bool(found))
    return found


class Planned(NamedTuple):
    outlook: Outlook
    seed: int
    cell: Cell | None = None
    stored: bool = False


def _find(name: str) -> ModelSource:
    return find_model(name, download=False)


def _has_weights(model: str) -> bool:
    try:
        return bool(_find(model))
    except InputError:
        return False


def _device(asked: str | None) -> str:
    return asked if asked and asked.startswith("cuda") else choose_device(asked)


def _identified(cells: list[Cell], store: Store) -> list[Planned]:
    """Of `auto`, all the cells that no stored result has made needless. A cell's seeds share one outlook."""
    there = set() if store.refresh else set(store.ids())
    stored = {cell.id: record for cell in cells if cell.id in there and (record := store.result(cell.id, cell.code))}
    turns, corpus = Turns(cells, stored), Corpus(cells[0].setup)
    pairs = {(id(cell.defense), id(cell.attack)): cell for cell in cells}
    outlooks = {pair: outlook_of(cell, corpus) for pair, cell in pairs.items()}
    return [
        Planned(outlooks[id(cell.defense), id(cell.attack)], cell.seed, cell, cell.id in stored)
        for cell in cells
        if not turns.needless(cell)
    ]


def _sketched(chosen: Mapping[str, Any], settings: Settings, registry: Registry) -> Iterator[Planned]:
    config, device, queries = architecture(settings.model), _device(settings.device), QUERIES
    shape, dtype = Shape.of(config), dtype_of(settings, device, str(config.dtype or "float32").removeprefix("torch."))
    with suppress(KeyError):
        queries = sum(s.train or 0 for s in read_mix(shipped("mixes")[settings.queries]).sources.values()) or QUERIES
    length = min(QUERY_LENGTH, settings.query_length)
    defenses, attacks = plugins_of(chosen, registry, settings)

    def outlook(defense: Defense, attack: Attack) -> Outlook:
        count = min(queries, (settings.query_tokens or queries * length) * attack.budget_factor() / length)
        return Outlook(settings, shape, device, dtype, defense, attack, count, length, bool(settings.base))

    for defense in defenses:
        for seed, one in product(settings.seeds, [outlook(defense, attack) for attack in attacks]):
            yield Planned(one, seed)


def _shares_scores(record: Record, setup: ModelSetup) -> bool:
    same_model = (record.provenance.model_digest, record.dtype) == (setup.source.digest, setup.dtype)
    return bool(record.scores) and same_model and setup.scored.items() <= record.provenance.data.items()


def _forecasts(rows: list[Planned], store: Store, shards: int, started: bool) -> Iterator[Forecast]:
    machine, cells = Machine.here(store.folder), [row.cell for row in rows if row.cell]
    earlier = [] if store.refresh or not cells else [r for r in store.records() if _shares_scores(r, cells[0].setup)]
    deployed, scored = {(record.defense.label, record.seed) for record in earlier}, bool(earlier)
    begun = set() if store.refresh else store.begun()

    @cache
    def alike(outlook: Outlook) -> Forecast:
        """What the cell's seeds have in common."""
        defaults, speed = profile_defaults(outlook.settings.profile), speed_of(outlook)
        footprint = estimate(outlook, shards)
        return Forecast(
            cells[0].setup.source.name if cells else outlook.settings.model,
            label(outlook.defense, defaults),
            label(outlook.attack, defaults),
            seed=0,
            id=None,
            state="to run" if outlook.applies else "not applicable",
            seconds=0.0,
            memory=footprint.memory,
            gpu_memory=footprint.gpu_memory,
            disk=footprint.disk,
            declared=outlook.declared,
            speed_assumed=speed.assumed,
            problem=None if speed.assumed else misfit(outlook, [machine], shards),
        )

    seconds = cache(lambda outlook, shared: duration(outlook, speed_of(outlook), shared, shards))
    for outlook, seed, cell, stored in rows:
        found = replace(alike(outlook), seed=seed, id=cell.id if cell else None)
        if stored:
            yield replace(found, state="stored", problem=None)
            continue
        shared = Shared(started, scored, (found.defense, seed) in deployed)
        yield replace(found, state="resumes" if found.id in begun else found.state, seconds=seconds(outlook, shared))
        started, scored = True, scored or (outlook.applies and outlook.rules.scores_tasks)
        deployed.add((found.defense, seed))
