"""Load a victim for the commands that run no cells, such as `bench eval` and `bench export`."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bench.api.plugin import Defense
from bench.api.registry import Registry
from bench.records.store import Store
from bench.runner.callbacks import Callbacks
from bench.runner.cells import with_fallback
from bench.runner.corpus import Corpus
from bench.runner.loaded_victim import LoadedVictim
from bench.runner.model_setup import ModelSetup, data_folder
from bench.runner.preflight import check_base
from bench.runner.settings import Settings, normalise_settings
from bench.runner.specs import Spec, create_one


def load_victim(
    settings: dict[str, Any],
    store: Store,
    callbacks: Callbacks,
    *,
    defense: Spec | None = None,
    data_dir: str | Path | None = None,
    plugins: Iterable[str | Path] = (),
    scores: bool = False,
    calibrates: bool = False,
    unsandboxed: bool = False,
) -> tuple[LoadedVictim, Defense | None]:
    """Load a victim, and create the defense if one is named.

    Missing data is reported before any weight is read: the tasks' if `scores`, and the queries' too if `calibrates`.
    """
    registry, data = Registry(plugins), data_folder(data_dir)

    def attempt(settled: Settings) -> tuple[ModelSetup, Defense | None]:
        chosen = None if defense is None else create_one(registry.defenses, defense, settled.defaults)
        setup = ModelSetup(settled, data, store, unsandboxed)
        setup.check_columns()
        calibrating = calibrates or chosen is not None
        if scores or calibrating:  # Calibration samples are checked against the tasks' items.
            for task in setup.tasks:
                task.identity()
        if calibrating:
            setup.queries.digest(), setup.calibration_prose
        return setup, chosen

    store.prepare()
    setup, chosen = with_fallback(normalise_settings(settings, "the arguments"), attempt)
    check_base(setup)
    return LoadedVictim(setup, Corpus(setup), callbacks), chosen
