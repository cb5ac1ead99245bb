"""Running one cell: victim, deployment, target, attack, scores."""

from __future__ import annotations

import json
import logging
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path

import torch

from bench.common import distributed
from bench.common.errors import InputError, NotApplicable
from bench.common.hashing import digest
from bench.common.redaction import without_paths, without_secrets
from bench.records.schema import WRONG_INPUT, Record
from bench.runner.cells import Cell
from bench.runner.games.choice import rules_of
from bench.runner.games.rules import Deployed, Rules
from bench.runner.loaded_victim import LoadedVictim
from bench.runner.preflight import check_budget
from bench.runner.provenance import blank_record
from bench.serving.price import price_of
from bench.serving.served import ServedModel

log = logging.getLogger(__name__)


def run_cell(cell: Cell, loaded: LoadedVictim, replica_folder: Path | None = None) -> Record:
    """Whatever goes wrong inside a cell becomes its record's status and reason."""
    record = blank_record(cell)
    try:
        with redirect_stdout(sys.stderr):  # What a plugin prints is no result.
            _play(rules_of(cell), loaded, record, replica_folder)
        if len(set(map(digest, distributed.all_gather([record.metrics, record.cost.flops])))) > 1:
            raise RuntimeError("The processes' results differ. Draw all randomness from the generators that are given.")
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
        include={"scores", "metrics", "intervals", "domains", "items", "milestones", "tuning", "evidence"}
    )
    return record.model_copy(update=blank)


def _play(rules: Rules, loaded: LoadedVictim, record: Record, replica_folder: Path | None) -> None:
    loaded = rules.prepare(loaded, record)
    key, served = loaded.deploy(rules.cell.defense, rules.cell.seed)
    _describe(served, loaded, record)
    record.defense.served = key

    def applies() -> None:
        if rules.cell.auto:
            check_budget(rules.cell, loaded.corpus)

    rules.play(Deployed(loaded, served, key, applies), record, replica_folder)


def _describe(served: ServedModel, loaded: LoadedVictim, record: Record) -> None:
    secured = served.secured_parameters
    record.defense.secured_layers = served.secured_layers
    record.defense.secured_fraction = secured / record.parameters
    record.defense.releases = served.releases
    record.defense.changes_output = changes_output = served.deployment.transform is not None
    record.defense.scheme = served.deployment.scheme if served.releases or changes_output else None
    record.defense.notes = json.loads(json.dumps(dict(served.deployment.notes), allow_nan=False))
    record.price = price_of(served, getattr(torch, loaded.setup.checkpoint_dtype))
