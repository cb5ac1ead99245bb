"""`bench data`: list the datasets that a run needs, and download them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.api.plugin import Attack
from bench.api.registry import PluginRegistry, Registry
from bench.common.errors import DataUnavailable
from bench.data.datasets import DATASETS
from bench.data.domains import TASKS_OF_DOMAIN
from bench.data.folder import DataFolder
from bench.data.hub import HubFault
from bench.data.prose import prose_needs
from bench.data.queries import open_queries
from bench.records.schema import CUSTOMIZE
from bench.runner.model_setup import data_folder
from bench.runner.settings import DEFAULT_PROFILE, as_list, merge, normalise_settings, read_config, resolve_settings
from bench.runner.specs import Spec, create_all
from bench.tasks.registry import TaskOptions, needs, open_task


@dataclass(frozen=True)
class NeededData:
    """One split of a dataset that a run reads, and whether this machine has it."""

    name: str
    split: str
    state: str
    """`present`, `partial` (fewer rows than published), `cached` (here, but not in the data folder) or `missing`."""
    hub: str | None
    licence: str
    credit: str
    problem: str | None
    """Why the download failed."""


def datasets(
    attacks: Spec | Sequence[Spec] = (),
    *,
    config: str | Path | None = None,
    data_dir: str | Path | None = None,
    plugins: Iterable[str | Path] = (),
    download: bool = False,
    domains: str | Sequence[str] = (),
    **settings: Any,
) -> list[NeededData]:
    """List each dataset split that a run with these arguments reads, or that customising in `domains` reads.

    `download` fetches what the data folder lacks.
    """
    data, registry = data_folder(data_dir, create=download), Registry(plugins)
    given = read_config(config) if config else {}
    wanted: list[tuple[str, str]] = []
    for entry in given.get("models") or [{}]:
        chosen = merge(given, entry, normalise_settings(settings, "the arguments"))
        settled = resolve_settings(chosen, chosen.get("profile") or DEFAULT_PROFILE)
        plugged = create_all(registry.attacks, as_list(attacks or chosen.get("attacks")), settled.defaults)
        jobs = customizations(domains) if domains else []
        plugged += jobs
        for task in [*settled.tasks, *(task for job in jobs for task in TASKS_OF_DOMAIN[job.params["domain"]])]:
            wanted += needs(task)
            if not needs(task):  # It reads nothing from the data folder, or its name is wrong.
                open_task(task, TaskOptions(data)).identity()
        for mix in [settled.queries, *(mix for attack in plugged for mix in attack.mixes())]:
            wanted += open_queries(mix, data, columns=settled.columns).needs()
        wanted += [dataset for attack in plugged for dataset in attack.inputs().datasets]
        wanted += prose_needs(settled.prose, "fidelity") + prose_needs(settled.prose, "calibration")
    return [_look_up(data, name, split, download) for name, split in dict.fromkeys(wanted)]


def customizations(domains: str | Sequence[str], params: Mapping[str, Any] = {}) -> list[Attack]:
    """Create a customisation with `params` for each domain, or just one if no domain is named.

    Its class lives in `bench.studies`, which the core doesn't import, so it is found by its entry point.
    """
    registry = PluginRegistry("customisation", Attack)  # type: ignore[type-abstract]
    named = [str(domain).strip().lower() for domain in as_list(domains)]
    wanted = [{"domain": domain} for domain in (TASKS_OF_DOMAIN if "all" in named else named)] or [{}]
    return [registry.create(registry.get(CUSTOMIZE), {**params, **domain}) for domain in wanted]


def _look_up(data: DataFolder, name: str, split: str, download: bool) -> NeededData:
    problem = None
    if download:
        try:
            data.download(name, split)
        except (DataUnavailable, HubFault) as error:
            problem = str(error).partition(" Run `bench data")[0]
    if not data.present(name, split):
        state = "missing"
    elif data.folder and not data.path(name, split).is_relative_to(data.folder):
        state = "cached"
    else:
        state = "partial" if data.partial(name, split) else "present"
    if known := DATASETS.get(name):
        return NeededData(name, split, state, known.hub, known.licence, known.credit, problem)
    return NeededData(name, split, state, None, "", "", problem)
