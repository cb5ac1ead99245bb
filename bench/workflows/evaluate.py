"""Scoring a model, or a defense's served model, with no attack."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from bench.api.plugin import Defense
from bench.api.registry import Registry
from bench.errors import InputError, NotApplicable
from bench.records.store import Store
from bench.runner.cells import with_fallback
from bench.runner.corpus import Corpus
from bench.runner.events import Audience, Observer
from bench.runner.model_setup import Setup, data_folder
from bench.runner.settings import Settings, tidy
from bench.runner.specs import Spec, create_one
from bench.runner.workbench import Workbench
from bench.tasks.task import Outcome


def open_workbench(
    settings: dict[str, Any],
    store: Store,
    audience: Audience,
    *,
    defense: Spec | None = None,
    data_dir: str | Path | None = None,
    plugins: Iterable[str | Path] = (),
    scores: bool = False,
    calibrates: bool = False,
    unsandboxed: bool = False,
) -> tuple[Workbench, Defense | None]:
    """Load a victim outside a matrix, once the data is found that it `scores` on or `calibrates` with."""
    registry, data = Registry(plugins), data_folder(data_dir)

    def attempt(settled: Settings) -> tuple[Setup, Defense | None]:
        chosen = None if defense is None else create_one(registry.defenses, defense, settled.defaults)
        setup = Setup(settled, data, store, unsandboxed)
        calibrating = calibrates or chosen is not None
        if scores or calibrating:  # Calibration samples are checked against the tasks' items.
            for task in setup.tasks:
                task.identity()
        if calibrating:
            setup.queries.digest(), setup.calibration_prose
        return setup, chosen

    store.prepare()
    setup, chosen = with_fallback(tidy(settings, "the arguments"), attempt)
    return Workbench(setup, Corpus(setup), audience), chosen


def evaluate(
    *,
    defense: Spec | None = None,
    out: str | Path = "results",
    data_dir: str | Path | None = None,
    plugins: Iterable[str | Path] = (),
    force: bool = False,
    unsafe_no_sandbox: bool = False,
    observers: Sequence[Observer] = (),
    **settings: Any,
) -> dict[str, dict[str, Outcome]]:
    """Each task's rows. `settings` are those of `run`, but with `tasks` named and no `limit`, every item is scored."""
    if settings.get("tasks") or settings.get("eval_data"):
        settings.setdefault("limit", None)
    audience = Audience(observers)
    try:
        bench, chosen = open_workbench(
            settings,
            Store(out, refresh=force),
            audience,
            defense=defense,
            data_dir=data_dir,
            plugins=plugins,
            scores=True,
            unsandboxed=unsafe_no_sandbox,
        )
        role, key, model = "model", bench.digest, bench.predictor
        if chosen:
            key, served = bench.deploy(chosen, bench.setup.settings.seeds[0])
            role, model = "served model", served.predictor
        return {task.name: bench.task_outcomes(role, key, model, task) for task in bench.setup.tasks}
    except NotApplicable as error:
        raise InputError(f"This defense doesn't apply to this model: {error}") from error
    finally:
        audience.tell("closed")
