"""Describes a cell so that another process can rebuild it. A job is pickled only for the user's own processes."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.api.budget import Budget
from bench.api.registry import Registry
from bench.common.errors import InputError
from bench.data.folder import DataFolder
from bench.models.loading.source import ModelSource
from bench.records.store import Store
from bench.runner.cells import Cell
from bench.runner.chains.chain import members
from bench.runner.model_setup import ModelSetup
from bench.runner.settings import Settings


@dataclass(frozen=True)
class Job:
    """A cell as plain values. It names its files by their paths, so the other process must see the same files."""

    id: str
    code: str
    settings: Settings
    pair: bytes
    """The pickled defense and attack, whose classes may exist only once `plugins` are loaded."""
    plugins: list[Path]
    seed: int
    matrix: str | None
    auto: bool
    budget: Budget
    models: dict[str, ModelSource]
    data: Path | None
    out: Path
    refresh: bool
    unsandboxed: bool
    replica: Path | None

    @classmethod
    def of(cls, cell: Cell, plugins: Sequence[Path], replica: Path | None) -> Job:
        """Describe `cell`. `replica` is the folder in which its replica is to be saved, if any."""
        setup, settings = cell.setup, cell.setup.settings
        for plugin in (*members(cell.defense), *members(cell.attack)):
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
            budget=cell.run_budget,
            models={settings.model: setup.source, **base, **cell.models},
            data=setup.data.folder,
            out=setup.store.folder,
            refresh=setup.store.refresh,
            unsandboxed=setup.unsandboxed,
            replica=replica,
        )

    def open(self) -> Cell:
        """Rebuild the cell, and check that this process finds the same code and inputs as the one that sent it."""
        Registry(self.plugins)
        defense, attack = pickle.loads(self.pair)
        store = Store(self.out, self.refresh)
        setup = ModelSetup(self.settings, DataFolder(self.data), store, self.unsandboxed, self.models.__getitem__)
        cell = Cell(setup, defense, attack, self.seed, self.matrix, self.auto, self.budget)
        if cell.code != self.code:
            raise InputError("A worker has other code. Install the same semiopen-bench and plugins on every node.")
        if cell.id != self.id:
            raise InputError("A worker finds other inputs. Give every node the same files, Python and lm-eval.")
        return cell
