"""A game that an attack brings, such as membership inference."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any, cast

from bench.api.needs import Need
from bench.api.plugin import Game
from bench.api.victim import GameContext
from bench.common.cache_kinds import ResultsCache
from bench.common.fingerprint import harness_digest
from bench.common.hashing import digest
from bench.records.schema import Record
from bench.runner.attempt import Attempt, checkpoints_of
from bench.runner.cells import Cell
from bench.runner.games.rules import Deployed, Rules
from bench.runner.games.vendor import Tuner
from bench.runner.loaded_victim import LoadedVictim
from bench.runner.plugin_code import source_digest
from bench.runner.specs import identity

_PLAYED = {"metrics", "intervals", "evidence", "warnings", "cost", "curve", "queries"}


class PluginGame(Rules):
    scores_tasks = False

    def __init__(self, cell: Cell) -> None:
        super().__init__(cell)
        self._game = cast(Game, cell.attack.game())

    @property
    def name(self) -> str:
        return type(self._game).__name__.lower()

    @property
    def columns(self) -> list[str]:
        return list(self._game.columns)

    def prepare(self, loaded: LoadedVictim, record: Record) -> LoadedVictim:
        progress = partial(loaded.callbacks.emit, "progressed")
        tune = Tuner(loaded.network, loaded.corpus.codec, progress, checkpoints_of(self.cell, record))
        context = GameContext(loaded.context(self.cell.seed, "game"), loaded.setup.data.rows, tune)
        changed = self._game.prepare(loaded.victim, context)
        return loaded.with_weights(changed) if changed else loaded

    def play(self, deployed: Deployed, record: Record, replica_folder: Path | None) -> None:
        cell, play = self.cell, partial(self._play, deployed, record)
        if not cell.attack.black_box or cell.attack.needs - {Need.LOGITS}:
            play()
            return
        # Defenses that serve the same function share one run.
        attack = [identity(cell.attack), source_digest(cell.attack), cell.inputs, [q.digest for q in record.queries]]
        key = digest(deployed.key, attack, cell.seed, cell.conditions_digest, harness_digest("runner"))
        shared = Record.model_validate(
            {**record.model_dump(), **cell.setup.store.remember(ResultsCache.GAMES, key, play)}
        )
        for name in _PLAYED:
            setattr(record, name, getattr(shared, name))

    def _play(self, deployed: Deployed, record: Record) -> dict[str, Any]:
        outcome = Attempt(self.cell, deployed, record, challenge=self._game.challenge).run()
        verdict = self._game.score(outcome, deployed.served.predictor)
        record.metrics, record.intervals = dict(verdict.metrics), dict(verdict.intervals)
        record.evidence, record.warnings = dict(verdict.evidence), [*record.warnings, *verdict.warnings]
        return Record.model_validate(record.model_dump()).model_dump(mode="json", include=_PLAYED)
