"""A cell in a form that another process can take up. It travels only between the user's own processes."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from bench.api.plugin import Plugin
from bench.api.registry import Registry
from bench.common.errors import InputError
from bench.data.folder import DataFolder
from bench.models.loading.source import ModelSource
from bench.records.store import Store
from bench.runner.cells import Cell
from bench.runner.model_setup import ModelSetup
from bench.runner.settings import Settings, as_list

M = TypeVar("M", bound=BaseModel)
PATH_SETTINGS = ("model", "base", "queries", "eval_data", "tasks")


@dataclass(frozen=True)
class Job:
    id: str
    code: str
    settings: Settings
    pair: bytes
    """The defense and the attack, whose classes may exist only once `plugins` are loaded."""
    plugins: list[Path]
    seed: int
    matrix: str | None
    auto: bool
    models: dict[str, ModelSource]
    data: Path | None
    out: Path
    refresh: bool
    unsandboxed: bool
    replica: Path | None
    moved: dict[str, str] = field(default_factory=dict)
    """Where the files that settings and parameters name are on this machine."""

    @classmethod
    def of(cls, cell: Cell, plugins: Sequence[Path], replica: Path | None) -> Job:
        setup, settings = cell.setup, cell.setup.settings
        for plugin in (cell.defense, cell.attack):
            kind = type(plugin)
            if kind.__module__ == "__main__" or getattr(sys.modules[kind.__module__], kind.__name__, None) is not kind:
                raise InputError(
                    f"Other processes can't import {kind.__name__}. Put it at the top level of a file, and give that "
                    "with --plugin."
                )
        base = {settings.base: setup.base} if settings.base and setup.base else {}
        return cls(
            id=cell.id,
            code=cell.code,
            settings=settings.model_copy(update={"device": setup.device}),
            pair=pickle.dumps((cell.defense, cell.attack)),
            plugins=list(plugins),
            seed=cell.seed,
            matrix=cell.matrix,
            auto=cell.auto,
            models={settings.model: setup.source, **base, **cell.models},
            data=setup.data.folder,
            out=setup.store.folder,
            refresh=setup.store.refresh,
            unsandboxed=setup.unsandboxed,
            replica=replica,
        )

    def open(self) -> Cell:
        Registry(self.plugins)
        defense, attack = (self._moved(plugin, path_fields(plugin)) for plugin in pickle.loads(self.pair))
        models = {self.moved.get(name, name): model for name, model in self.models.items()}
        settings = self._moved(self.settings, PATH_SETTINGS)
        store = Store(self.out, self.refresh)
        setup = ModelSetup(settings, DataFolder(self.data), store, self.unsandboxed, models.__getitem__)
        cell = Cell(setup, defense, attack, self.seed, self.matrix, self.auto)
        if cell.code != self.code:
            raise InputError("A worker has other code. Install the same semiopen-bench and plugins on every node.")
        if cell.id != self.id:
            raise InputError("A worker finds other inputs. Give every node the same Python and the same lm-eval.")
        return cell

    def _moved(self, values: M, fields: Iterable[str]) -> M:
        def move(value: Any) -> Any:
            return type(value)(map(move, value)) if isinstance(value, list | tuple) else self.moved.get(value, value)

        return values.model_copy(update={name: move(getattr(values, name)) for name in fields})


def path_fields(plugin: Plugin) -> list[str]:
    """Those of the type `OwnPath`, which shows in what a record would hold of a path."""
    own = Path(__file__)

    def is_path(name: str, value: Any) -> bool:
        if not value or not all(isinstance(item, str) for item in as_list(value)):
            return False
        tried = plugin.model_copy(update={name: str(own) if isinstance(value, str) else type(value)([str(own)])})
        return as_list(tried.model_dump(mode="json", warnings=False).get(name)) == [own.name]

    return [name for name, value in plugin if is_path(name, value)]
