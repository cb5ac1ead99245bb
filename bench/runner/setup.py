"""Settings, resolved to one model, its data and its budget. Nothing heavy is loaded until it is needed."""

from __future__ import annotations

import json
import math
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from bench.api.budget import Budget
from bench.data.folder import DataFolder
from bench.data.queries import QuerySet, open_queries, prose_digest
from bench.errors import InputError
from bench.models.anatomy import layers_name, matrix_flops
from bench.models.hardware import choose_device
from bench.models.loading import load_skeleton
from bench.models.source import find_model
from bench.runner.config import Settings
from bench.runner.fingerprint import harness_digest
from bench.runner.store import Store
from bench.scoring.catalog import TaskOptions, open_eval_data, open_task
from bench.scoring.code import CodeOptions
from bench.scoring.task import Task


def data_folder(given: str | Path | None, create: bool = False) -> DataFolder:
    folder = given or os.environ.get("BENCH_DATA_DIR")
    return DataFolder(Path(folder) if folder else None, create)


@dataclass(frozen=True)
class Shape:
    parameters: int
    model_flops: float
    """Of one token's forward pass."""
    layer_flops: float
    context: int | None


class Setup:
    def __init__(self, settings: Settings, data: DataFolder, store: Store, unsandboxed: bool = False) -> None:
        self.settings, self.data, self.store = settings, data, store
        code = CodeOptions(unsandboxed, settings.code_judge, store.folder / "generations")
        self._options = TaskOptions(data, settings.limit, settings.chat_template, code=code, judge=settings.judge)
        self.tasks = self.open_tasks(settings.limit)
        if not self.tasks:
            raise InputError("There is nothing to score. Name --tasks or --eval-data.")
        self.queries = self.open_mix(settings.queries)
        self.device = choose_device(settings.device)
        self.source = find_model(settings.model)
        self.base = find_model(settings.base) if settings.base else self.source.adapts

    def open_tasks(self, limit: int | None) -> list[Task]:
        options = replace(self._options, limit=limit)
        tasks = [open_task(name, options) for name in self.settings.tasks]
        return [*tasks, open_eval_data(Path(self.settings.eval_data), options)] if self.settings.eval_data else tasks

    def open_mix(self, name: str) -> QuerySet:
        return open_queries(name, self.data, strict=self.settings.complete_data)

    @cached_property
    def scored(self) -> dict[str, str]:
        """A hash of each task's items, and of the text for fidelity."""
        tasks = {task.name: task.identity() for task in self.tasks}
        return {**tasks, "fidelity": prose_digest(self.settings.prose, self.data, "fidelity")}

    @cached_property
    def calibration_prose(self) -> str:
        return prose_digest(self.settings.prose, self.data, "calibration")

    @cached_property
    def checkpoint_dtype(self) -> str:
        config = json.loads(((self.source.adapts or self.source).folder / "config.json").read_bytes())
        return str(config.get("dtype") or config.get("torch_dtype") or "float32")

    @property
    def dtype(self) -> str:
        return self.settings.dtype or ("float32" if self.device == "cpu" else self.checkpoint_dtype)

    @cached_property
    def shape(self) -> Shape:
        def measure() -> list[float | None]:
            net = load_skeleton(self.source)
            flops, first = matrix_flops(net), f"{layers_name(net)}.0."
            layer = sum(value for name, value in flops.items() if name.startswith(first))
            context = getattr(net.config.get_text_config(), "max_position_embeddings", None)
            return [sum(weight.numel() for weight in net.parameters()), sum(flops.values()), layer, context]

        return Shape(*self.store.remember("shapes", self.source.digest + harness_digest("models"), measure))

    @cached_property
    def budget(self) -> Budget:
        flops = self.settings.flops
        if flops is None and self.settings.flops_per_parameter:
            flops = self.settings.flops_per_parameter * self.shape.parameters
        return Budget(query_tokens=self.settings.query_tokens, flops=flops)

    @property
    def query_length(self) -> int:
        return int(min(self.settings.query_length, self.shape.context or math.inf))

    @property
    def private(self) -> bool:
        own_task = self.settings.eval_data or any(Path(name).expanduser().is_file() for name in self.settings.tasks)
        return bool(self.source.local or (self.base and self.base.local) or self.queries.own or own_task)
