"""Resolves settings into a model, its tasks, its queries and its budget."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import astuple, replace
from functools import cached_property
from pathlib import Path

from bench.api.budget import Budget
from bench.common.cache_kinds import ResultsCache, UserCache
from bench.common.errors import InputError
from bench.common.fingerprint import harness_digest
from bench.common.hashing import digest, file_digest
from bench.common.memo import disk_cached
from bench.data.folder import DataFolder
from bench.data.prose import prose_digest
from bench.data.queries import QuerySet, open_queries
from bench.data.user_files.naming import check_columns
from bench.data.user_files.tables import SUFFIXES, format_of
from bench.models.hardware import choose_device, has_native_bfloat16
from bench.models.loading.networks import load_config
from bench.models.loading.source import ModelSource, find_model, start_hashing
from bench.models.size import Shape
from bench.records.store import Store
from bench.runner.budgets import sized
from bench.runner.settings import Settings
from bench.tasks.code.problems import CodeOptions
from bench.tasks.registry import TaskOptions, open_eval_data, open_task
from bench.tasks.task import Prompted, Task


def data_folder(given: str | Path | None, create: bool = False) -> DataFolder:
    folder = given or os.environ.get("BENCH_DATA_DIR")
    return DataFolder(Path(folder) if folder else None, create)


def dtype_of(settings: Settings, device: str, of_checkpoint: str) -> str:
    return settings.dtype or ("float32" if device == "cpu" else of_checkpoint)


def budget_of(settings: Settings, shape: Shape) -> Budget:
    by_size = settings.flops_per_parameter and settings.flops_per_parameter * shape.parameters
    return Budget(query_tokens=settings.query_tokens, flops=settings.flops or by_size)


def budgets_of(settings: Settings, shape: Shape) -> list[Budget]:
    return sized(settings.budget, shape.parameters) or [budget_of(settings, shape)]


class ModelSetup:
    """The model's source, the data and the budget that all cells on one model share. It loads no weights."""

    def __init__(
        self,
        settings: Settings,
        data: DataFolder,
        store: Store,
        unsandboxed: bool = False,
        find: Callable[[str], ModelSource] = find_model,
        choose: Callable[[str | None], str] = choose_device,
    ) -> None:
        """Open the tasks and queries. `find` locates a model and `choose` picks the device, perhaps a remote one."""
        self.settings, self.data, self.store, self.unsandboxed, self.find = settings, data, store, unsandboxed, find
        code = CodeOptions(unsandboxed, settings.code_judge, store.folder / "generations")
        self._options = TaskOptions(
            data,
            settings.limit,
            settings.chat_template,
            code,
            settings.judge,
            tuple(settings.acc_norm),
            columns=settings.columns,
        )
        self.tasks = self.open_tasks(settings.limit)
        if not self.tasks:
            raise InputError("There is nothing to score. Name --tasks or --eval-data.")
        self.queries = self.open_mix(settings.queries)
        self.device = choose(settings.device)
        self.source = find(settings.model)
        self.base = find(settings.base) if settings.base else self.source.adapter_base
        start_hashing([self.source, self.base])
        if self.base and settings.eval_data:
            self._options = replace(self._options, labels=True)
            self.tasks = self.open_tasks(settings.limit)

    def open_tasks(self, limit: int | None) -> list[Task]:
        options = replace(self._options, limit=limit)
        tasks = [open_task(name, options) for name in self.settings.tasks]
        return [*tasks, open_eval_data(Path(self.settings.eval_data), options)] if self.settings.eval_data else tasks

    def open_mix(self, name: str) -> QuerySet:
        return open_queries(name, self.data, strict=self.settings.complete_data, columns=self.settings.columns)

    def check_columns(self, other_files: Iterable[str] = ()) -> None:
        """Raise `InputError` if `columns` names a column that the queries, the items and `other_files` all lack."""
        names = filter(None, [self.settings.eval_data, self.settings.queries, *other_files])
        paths = dict.fromkeys(Path(name).expanduser() for name in names)
        check_columns(self.settings.columns, [path for path in paths if format_of(path) in SUFFIXES])

    def file_digest(self, path: Path) -> str:
        """Hash a further file that a cell reads, together with the setting `columns`."""
        return digest(file_digest(path), self.settings.columns) if self.settings.columns else file_digest(path)

    @cached_property
    def scored(self) -> dict[str, str]:
        """A hash of each task's items by task name, and of the text for agreement and KL under "fidelity"."""
        tasks = {task.name: task.identity() for task in self.tasks}
        return {**tasks, "fidelity": prose_digest(self.settings.prose, self.data, "fidelity")}

    @cached_property
    def asked(self) -> list[str]:
        """A hash of each scored row's prompts and answers, which doesn't depend on how the dataset is stored."""

        def of(task: Task) -> list[str]:
            if not isinstance(task, Prompted):
                return [self.scored[task.name]]
            key = digest(self.scored[task.name], harness_digest("tasks"))
            return disk_cached(UserCache.ASKED, key, task.asked)

        return [row for task in self.tasks for row in of(task)]

    @cached_property
    def calibration_prose(self) -> str:
        """A hash of the text on which defenses calibrate."""
        return prose_digest(self.settings.prose, self.data, "calibration")

    @cached_property
    def checkpoint_dtype(self) -> str:
        config = json.loads((self.source.config_folder / "config.json").read_bytes())
        return str(config.get("dtype") or config.get("torch_dtype") or "float32")

    @property
    def dtype(self) -> str:
        return dtype_of(self.settings, self.device, self.checkpoint_dtype)

    @property
    def autocast(self) -> bool:
        """Whether the settings and the device allow bfloat16 autocast. The loaded victim may still rule it out."""
        return self.settings.autocast and has_native_bfloat16(self.device)

    @cached_property
    def shape(self) -> Shape:
        key = self.source.digest + harness_digest("models")
        return Shape(
            *self.store.remember(ResultsCache.SHAPES, key, lambda: astuple(Shape.of(load_config(self.source))))
        )

    @cached_property
    def budget(self) -> Budget:
        """The profile's budget, with any cap that the settings give directly. It is the first rung of `auto`."""
        return budget_of(self.settings, self.shape)

    @cached_property
    def budgets(self) -> list[Budget]:
        """The budgets at which a named attack runs, the smallest first: those of `--budget`, or else the profile's."""
        return budgets_of(self.settings, self.shape)

    @property
    def query_length(self) -> int:
        return int(min(self.settings.query_length, self.shape.context or math.inf))

    @cached_property
    def scored_files(self) -> str | None:
        """A hash of the user's own files of items and of tasks, and of how their columns are read."""
        paths = (Path(name).expanduser() for name in [*self.settings.tasks, self.settings.eval_data] if name)
        files = [file_digest(path) for path in paths if path.is_file()]
        return digest(files, self.settings.columns) if files else None

    @property
    def private(self) -> bool:
        """Whether a model is local or some data is the user's own, so that results aren't uploaded by default."""
        own_task = self.scored_files is not None
        return bool(self.source.local or (self.base and self.base.local) or self.queries.own or own_task)
