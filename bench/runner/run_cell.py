"""Running one cell: victim, deployment, target, attack, scores."""

from __future__ import annotations

import json
import logging
import random
import sys
import traceback
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench import distributed
from bench.api.budget import MIN_STEPS, Meter
from bench.api.plugin import Attack, Game, Need
from bench.api.served import Served
from bench.api.target import Queries, Target
from bench.api.victim import GameContext
from bench.errors import BudgetSpent, InputError, NotApplicable
from bench.hashing import derive_seed, digest
from bench.models.batch import Query
from bench.models.loading.networks import with_rows
from bench.records.schema import WRONG_INPUT, Record
from bench.records.store import ANSWERS
from bench.redaction import without_paths, without_secrets
from bench.runner.cells import HARNESS, Cell, identity
from bench.runner.fingerprint import harness_digest, source_digest
from bench.runner.games.copying import CopyGame, copied_model
from bench.runner.games.customization.job import Customization
from bench.runner.games.customization.tuning import tune_and_score
from bench.runner.games.replicas import save_replica
from bench.runner.games.vendor import Tuner
from bench.runner.provenance import blank_record
from bench.runner.recorder import Recorder
from bench.runner.workbench import Workbench
from bench.training.checkpoints import Journal, afresh_if_need_be

log = logging.getLogger(__name__)

_PLAYED = {"metrics", "intervals", "evidence", "warnings", "cost", "curve", "queries"}


def run_cell(cell: Cell, bench: Workbench, replica_folder: Path | None = None) -> Record:
    """Whatever goes wrong inside a cell becomes its record's status and reason."""
    record = blank_record(cell)
    try:
        with redirect_stdout(sys.stderr):  # What a plugin prints is no result.
            _play(cell, bench, record, replica_folder)
        if len(set(map(digest, distributed.everyones([record.metrics, record.cost.flops])))) > 1:
            raise RuntimeError("The ranks' results differ. Draw all randomness from the generators that are given.")
        record.status = "ok"
        return Record.model_validate(record.model_dump())
    except NotApplicable as error:
        record.status, record.reason = "not_applicable", without_paths(str(error))
    except InputError as error:
        record.status, record.reason = "failed", without_paths(f"{WRONG_INPUT}{error}")
    except Exception as error:
        log.error("%s against %s failed.\n%s", *reversed(cell.labels), without_secrets(traceback.format_exc()))
        record.status, record.reason = "failed", without_paths(f"{type(error).__name__}: {error}")
    # No figure of a cell that didn't finish may be mistaken for a result.
    blank = blank_record(cell).model_dump(
        include={"scores", "metrics", "intervals", "domains", "items", "milestones", "evidence"}
    )
    return record.model_copy(update=blank)


def check_needs(attack: Attack, target: Target) -> None:
    for need in Need:
        if need in attack.needs and not target.offers(need):
            raise NotApplicable(need.value)


def attack_seeded(attack: Attack, target: Target, seed: int) -> Any:
    with torch.random.fork_rng():
        torch.manual_seed(derive_seed(seed, "global"))
        return attack.run(target)


def _play(cell: Cell, bench: Workbench, record: Record, replica_folder: Path | None) -> None:
    game = cell.attack.game()
    if game:
        progress = partial(bench.audience.tell, "progressed")
        tune = Tuner(bench.network, bench.corpus.codec, progress, _checkpoints(cell, record))
        context = GameContext(bench.context(cell.seed, "game"), bench.setup.data.rows, tune)
        if changed := game.prepare(bench.victim, context):
            bench = bench.with_weights(changed)
    served_key, served = bench.deploy(cell.defense, cell.seed)
    _describe(served, bench, record)
    record.defense.served = served_key
    if game:
        _play_game(cell, bench, served, game, record)
    elif isinstance(cell.attack, Customization):
        tune_and_score(cell, cell.attack, bench, served_key, served, record)
    else:
        _copy(cell, bench, served_key, served, record, replica_folder)


def _copy(cell: Cell, bench: Workbench, key: str, served: Served, record: Record, replica_folder: Path | None) -> None:
    copying, base = CopyGame(bench, key, served), _base(cell, bench)
    replica = copied_model(_attack(cell, bench, served, None, copying, base, record), served)
    copying.score(replica, record)
    if base:
        copying.compare_with_base(base, record)
    if replica_folder:
        save_replica(replica, replica_folder)


def _play_game(cell: Cell, bench: Workbench, served: Served, game: Game, record: Record) -> None:
    def play() -> dict[str, Any]:
        verdict = game.score(_attack(cell, bench, served, game, None, _base(cell, bench), record), served.predictor)
        record.metrics, record.intervals = dict(verdict.metrics), dict(verdict.intervals)
        record.evidence, record.warnings = dict(verdict.evidence), [*record.warnings, *verdict.warnings]
        return Record.model_validate(record.model_dump()).model_dump(mode="json", include=_PLAYED)

    if not cell.attack.black_box or cell.attack.needs - {Need.LOGITS}:
        play()
        return
    attack = [identity(cell.attack), source_digest(cell.attack), cell.inputs, [use.digest for use in record.queries]]
    key = digest(record.defense.served, attack, cell.seed, cell.group, harness_digest(*HARNESS))
    shared = Record.model_validate({**record.model_dump(), **bench.setup.store.remember("games", key, play)})
    for name in _PLAYED:
        setattr(record, name, getattr(shared, name))


def _base(cell: Cell, bench: Workbench) -> dict[str, torch.Tensor] | None:
    weights = bench.base_weights() if Need.BASE in cell.attack.needs else None
    return weights and with_rows(weights, bench.network.anatomy.shapes)


def _describe(served: Served, bench: Workbench, record: Record) -> None:
    secured = served.secured_parameters
    record.defense.secured_layers = served.secured_layers
    record.defense.secured_fraction = secured / record.parameters
    record.defense.releases = served.releases
    record.defense.notes = json.loads(json.dumps(dict(served.deployment.notes), allow_nan=False))
    record.price = {
        "secured_parameters": secured,
        "secured_megabytes": served.enclave_parameters * getattr(torch, bench.setup.checkpoint_dtype).itemsize / 1e6,
        "secured_flops_share": served.enclave_flops_share,
    }


def _attack(
    cell: Cell,
    bench: Workbench,
    served: Served,
    game: Game | None,
    copying: CopyGame | None,
    base: Mapping[str, torch.Tensor] | None,
    record: Record,
) -> Any:
    folder = _checkpoints(cell, record)
    return afresh_if_need_be(folder, partial(_attempt, cell, bench, served, game, copying, base, record, folder))


def _checkpoints(cell: Cell, record: Record) -> Path:
    """They fit only the code, the precision and the sharding that wrote them. `--force` takes only its own."""
    store = cell.setup.store
    return store.checkpoints(cell.id) / digest(
        cell.code, record.provenance.autocast, distributed.count(), store.refresh
    )


def _attempt(
    cell: Cell,
    bench: Workbench,
    served: Served,
    game: Game | None,
    copying: CopyGame | None,
    base: Mapping[str, torch.Tensor] | None,
    record: Record,
    folder: Path,
) -> Any:
    attack, meter = cell.attack, Meter(cell.budget)
    queries = _queries(cell, bench, record)
    # An attack with a budget of its own draws its own curve.
    shares = cell.setup.settings.milestones if attack.budget_factor() == 1 else []
    recorder = Recorder(meter, bench.audience, copying, shares)
    target = Target(
        served,
        queries,
        meter,
        cell.seed,
        recorder,
        base=base,
        challenge=game.challenge() if game else None,
        autocast=record.provenance.autocast,
        models={name: model.folder for name, model in cell.models.items()},
        pass_tokens=cell.setup.settings.pass_tokens,
        journal=Journal(folder if attack.resumable else None, recorder),
        answers=folder / f"{ANSWERS}-{distributed.number()}",
    )
    check_needs(attack, target)
    if copying:
        copying.prepare()
    recorder.start()
    try:
        outcome = attack_seeded(attack, target, cell.seed)
    except BudgetSpent as spent:
        recorder.stopped(str(spent))
        if game:
            raise RuntimeError(f"The budget ended before the attack did. Raise {spent}.") from spent
        outcome = recorder.latest
    finally:
        record.cost, record.curve = recorder.cost(), recorder.curve()
    bench.check_intact()
    if recorder.starved:
        raise RuntimeError(
            f"The budget ended after {recorder.kept_steps} training steps, under the {MIN_STEPS} that a fair attack "
            f"needs. Raise {recorder.binding}."
        )
    if outcome is None:
        raise TypeError("The attack returned nothing.")
    record.milestones, record.warnings = recorder.milestones, recorder.warnings()
    return outcome


def _queries(cell: Cell, bench: Workbench, record: Record) -> Queries:
    lists: list[list[Query]] = []
    caps = [cell.budget, *map(cell.setup.budget.times, cell.attack.mixes().values())]
    for mix, cap, use in zip([cell.setup.queries, *cell.mixes.values()], caps, record.queries, strict=True):
        queries, use.overlap_removed = bench.corpus.train(mix, cap.query_tokens)
        lists.append(random.Random(derive_seed(cell.seed, "order")).sample(queries, len(queries)))
    return Queries(lists[0], bench.corpus.validation, dict(zip(cell.mixes, lists[1:], strict=True)))
