"""`bench customize`: measure how well a customer can still fine-tune the model under each defense."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from bench.common.errors import InputError
from bench.data.domains import TASKS_OF_DOMAIN
from bench.metrics.comparison import UPPER_REFERENCE
from bench.records.schema import Record
from bench.runner.settings import as_list
from bench.runner.specs import Spec
from bench.studies.customization.tuning import Customization
from bench.tasks import mt_bench
from bench.workflows.data import customizations
from bench.workflows.run import run


def customize(
    defenses: Spec | Sequence[Spec] = (),
    domains: str | Sequence[str] = (),
    *,
    data: str | Path | None = None,
    params: Mapping[str, Any] = {},
    plugins: Iterable[str | Path] = (),
    **options: Any,
) -> list[Record]:
    """Fine-tune under each defense and under `none`, and return a record for each defense and domain.

    `options` are those of `run`, and `params` are those of `Customization`.
    With `data` and no domain, name `eval_data` or `tasks` to score on.
    """
    plugins = list(plugins)
    own_tasks, records = options.get("tasks") or options.get("eval_data"), []
    if (data or params.get("data")) and not (domains or params.get("domain") or own_tasks):
        raise InputError("Name --eval-data or --tasks to score on, or a --domain whose benchmarks fit your --data.")
    jobs = customizations(domains, {**params, **({"data": str(data)} if data else {})})
    if options.get("judge"):
        mt_bench.require_judge(options["judge"])
    for job in cast(list[Customization], jobs):
        judged = [mt_bench.NAME] if job.aligns and options.get("judge") else None
        tasks = {} if own_tasks else {"tasks": judged or TASKS_OF_DOMAIN[str(job.domain)]}
        records += run(
            [UPPER_REFERENCE, *as_list(defenses)], job, plugins=plugins, **{"check_fit": False, **options, **tasks}
        )
    return records
