"""`bench eval`: score a model, or a defense's served model, with no attack."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from bench.common.errors import InputError, NotApplicable
from bench.records.store import Store
from bench.runner.callbacks import Callbacks, Observer
from bench.runner.specs import Spec
from bench.runner.standalone import load_victim
from bench.tasks.task import Outcome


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
    """Score a model, as `defense` serves it if one is named, and return its scores by task and row.

    `settings` are those of `run`. If they name tasks and no `limit`, every item is scored.
    """
    if settings.get("tasks") or settings.get("eval_data"):
        settings.setdefault("limit", None)
    callbacks = Callbacks(observers)
    try:
        loaded, chosen = load_victim(
            settings,
            Store(out, refresh=force),
            callbacks,
            defense=defense,
            data_dir=data_dir,
            plugins=plugins,
            scores=True,
            unsandboxed=unsafe_no_sandbox,
        )
        role, key, model = "model", loaded.digest, loaded.predictor
        if chosen:
            key, served = loaded.deploy(chosen, loaded.setup.settings.seeds[0])
            role, model = "served model", served.predictor
        return {task.name: loaded.task_outcomes(role, key, model, task) for task in loaded.setup.tasks}
    except NotApplicable as error:
        raise InputError(f"This defense doesn't apply to this model: {error}") from error
    finally:
        callbacks.emit("closed")
