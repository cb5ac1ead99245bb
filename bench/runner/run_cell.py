"""Run one cell, which is one attack against one defense with one seed, and build its record.

`run_cell` lists the steps in the order in which they happen. Most of the work is in five other files:

- cells.py says what a cell is, and what its id depends on.
- loaded_victim.py holds the victim, deploys a defense on it, and caches task scores.
- games/rules.py says what each step does in each kind of cell. The usual kind is `Copying`.
- attempt.py builds the attack's `Target`, and runs the attack within its budget.
- games/copying.py turns the attack's weights into a model, and scores it against the victim.
"""

from __future__ import annotations

import logging
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch

from bench.common import distributed
from bench.common.errors import InputError, NotApplicable, NotReplayable
from bench.common.hashing import digest
from bench.common.redaction import without_paths, without_secrets
from bench.records.schema import WRONG_INPUT, Record
from bench.runner.attempt import AttackSummary, Results, TrainingMonitor
from bench.runner.cells import Cell
from bench.runner.chains.needs import check_needs
from bench.runner.defense_use import describe_deployment
from bench.runner.games.replicas import save_replica
from bench.runner.games.rules import Rules, rules_of
from bench.runner.loaded_victim import Deployed, LoadedVictim
from bench.runner.provenance import blank_record
from bench.runner.twins import from_twin, offer_to_twins
from bench.serving.price import price_of
from bench.training.checkpoint_store import discard_checkpoints

log = logging.getLogger(__name__)


def run_cell(cell: Cell, loaded: LoadedVictim, replica_folder: Path | None = None) -> Record:
    """Run a cell and return its record. An error is not raised: it becomes the record's status and reason."""
    rules, monitor = rules_of(cell), TrainingMonitor(cell, loaded.callbacks)
    known = dict(blank_record(cell))  # The fields that a record has whether or not its cell finishes.
    try:
        with redirect_stdout(sys.stderr):  # What a plugin prints is not a result.
            prepared = rules.prepare_victim(loaded)
            deployed = Deployed(prepared, *prepared.deploy(cell.defense, cell.seed))
            known |= _describe_deployment(cell, deployed, known)
            if not replica_folder and (shared := from_twin(cell, Record.model_construct(**known))):
                return shared
            target, known["queries"] = rules.build_target(deployed, monitor)
            check_needs(cell.attack, target)
            rules.score_victim(deployed)
            outcome, summary = rules.attack(deployed, target, monitor)
            del target  # It may hold the base's weights and cached activations, which scoring doesn't need.
            results = rules.score(deployed, outcome)
            if replica_folder and rules.makes_copy:
                save_replica(outcome, replica_folder)
        _check_ranks_agree(results, summary)
        record = _finished_record(known, summary, results, rules)
        offer_to_twins(cell, record)
        return record
    except NotReplayable:  # The checkpoints of an interrupted run don't fit this one.
        discard_checkpoints(cell.checkpoint_folder)
        return run_cell(cell, loaded, replica_folder)
    except Exception as error:
        # Nothing from here on may enter a collective, because the other ranks may not have failed.
        return _unfinished_record(known, monitor, error)


def _describe_deployment(cell: Cell, deployed: Deployed, known: dict[str, Any]) -> dict[str, Any]:
    """Return the record's fields that depend on the deployed victim: `defense`, `price` and `provenance`."""
    served = deployed.served
    defense = describe_deployment(cell.defense, served, deployed.loaded) | {"served": deployed.key}
    price = price_of(served, getattr(torch, deployed.loaded.setup.checkpoint_dtype))
    provenance = known["provenance"].model_copy(update={"autocast": deployed.loaded.autocast})
    return {"defense": known["defense"].model_copy(update=defense), "price": price, "provenance": provenance}


def _check_ranks_agree(results: Results, summary: AttackSummary) -> None:
    if len(set(map(digest, distributed.all_gather([results.metrics, summary.cost.flops])))) > 1:
        raise RuntimeError("The processes' results differ. Draw all randomness from the generators that are given.")


def _finished_record(known: dict[str, Any], summary: AttackSummary, results: Results, rules: Rules) -> Record:
    fields = known | summary.model_dump(exclude={"attack"}) | results.model_dump(exclude={"notes"})
    fields.update(
        status="ok",
        attack=known["attack"].model_copy(update={"notes": results.notes} | summary.attack),
        price=known["price"] | results.price,
        warnings=summary.warnings + results.warnings,
    )
    record = Record(**fields)
    record.warnings += rules.warnings(record)
    return record


def _unfinished_record(known: dict[str, Any], monitor: TrainingMonitor, error: Exception) -> Record:
    """Return a record with the error and what the attack had spent. It has no scores to mistake for a result."""
    status, reason = "failed", f"{type(error).__name__}: {error}"
    if isinstance(error, NotApplicable):
        status, reason = "not_applicable", str(error)
    elif isinstance(error, InputError):
        reason = f"{WRONG_INPUT}{error}"
    else:
        trace = without_secrets(traceback.format_exc())
        log.error("%s against %s failed.\n%s", known["attack"].label, known["defense"].label, trace)
    fields = known.copy()
    fields.update(status=status, reason=without_paths(reason), cost=monitor.cost(), curve=monitor.curve())
    return Record.model_construct(**fields)
