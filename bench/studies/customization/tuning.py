"""Running a customisation's cell."""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import cast

import torch

from bench.api.budget import MIN_STEPS
from bench.common.errors import InputError, NotApplicable
from bench.common.hashing import derive_seed, digest
from bench.data.domains import PREFERENCES, Preference, preference
from bench.data.overlap import Overlap
from bench.data.samples import Sample
from bench.data.user_files.preferences import read_preferences
from bench.metrics.gain import COLUMNS, gain_of
from bench.metrics.scores import tabulate
from bench.metrics.warnings import of_training
from bench.models.weights import weights_digest
from bench.records.schema import CUSTOMIZE, CurvePoint, QueryUse, Record
from bench.runner.cells import Cell
from bench.runner.games.rules import Deployed, Rules
from bench.runner.loaded_victim import LoadedVictim
from bench.runner.monitor import thinned
from bench.studies.customization import trainers
from bench.studies.customization.job import Customization
from bench.studies.customization.open_weights import OpenCopy

NO_OPEN_WEIGHT = "The defense leaves no weight open to train."
NO_OPEN_MATRIX = "The defense leaves no matrix of a decoder layer open for an adapter. Try --method full."


class Customizing(Rules):
    name = command = CUSTOMIZE
    flags = ("model", "base", "tasks", "limit", "eval_data", "columns")

    @property
    def columns(self) -> list[str]:
        return COLUMNS

    @property
    def arguments(self) -> list[str]:
        return ["--param", self.cell.labels[1].partition(":")[2]]

    def check(self, shards: int) -> None:
        if shards > 1:
            raise InputError("A customisation runs on one device. Leave out --shards, and try --method lora or qlora.")
        job = cast(Customization, self.cell.attack)
        if job.aligns and job.data:  # A mistake in the file is found before any cell runs.
            read_preferences(Path(job.data).expanduser(), self.cell.setup.settings.columns)

    def play(self, deployed: Deployed, record: Record, replica_folder: Path | None) -> None:
        _tune_and_score(self.cell, cast(Customization, self.cell.attack), deployed, record)


def _tune_and_score(cell: Cell, job: Customization, deployed: Deployed, record: Record) -> None:
    loaded, served, served_key = deployed.loaded, deployed.served, deployed.key
    tasks, job = loaded.setup.tasks, job.settled(record.parameters)
    victim = loaded.outcomes("victim", loaded.digest, loaded.predictor, tasks)
    before = loaded.outcomes("served model", served_key, served.predictor, tasks)
    copy = OpenCopy(served)
    secured, device = copy.secured_digest(), torch.device(loaded.setup.device)
    # By default it would fork every GPU that is counted, even one that the driver can't run.
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(derive_seed(cell.seed, "customer"))
        if job.method == "full":
            copy.free_all()
        else:
            assert job.rank
            assert job.alpha
            copy.add_adapters(job.rank, job.alpha, job.dropout, quantise=job.method == "qlora")
        trained = copy.trainable
        if not trained:
            raise NotApplicable(NO_OPEN_MATRIX if copy.open and job.method != "full" else NO_OPEN_WEIGHT)
        with copy.as_served(derive_seed(cell.seed, "customer's noise")):
            used = _train(cell, job, loaded, copy, record)
        key = digest(served_key, weights_digest(copy.net.named_parameters()), job.params)
        after = loaded.outcomes("tuned model", key, copy.predictor, tasks)
    loaded.check_intact()
    if copy.secured_digest() != secured:
        raise RuntimeError("Fine-tuning changed a secured weight.")
    record.scores, record.items = tabulate(victim, before, after)
    record.metrics, record.intervals = gain_of(record.scores, record.items)
    record.metrics.update(trained_parameters=trained, samples=used)
    record.attack.notes = {"method": job.method, "lr": job.lr, "epochs": job.epochs, "secured_digest": secured}
    rows, figures = record.scores.values(), record.metrics
    doubts = {
        "partial_data": any(mix.missing for mix in record.queries[1:]) or any(row.partial_source for row in rows),
        "few_steps": record.cost.steps < MIN_STEPS,
        "no_better_than_guessing": (figures["after"] or 0) <= (figures["guessing"] or 0),
    }
    record.warnings += [code for code, holds in doubts.items() if holds]


def _train(cell: Cell, job: Customization, loaded: LoadedVictim, copy: OpenCopy, record: Record) -> int:
    """Returns how many samples were used."""
    points: list[CurvePoint] = []

    def report(step: int, steps: int, loss: float, rate: float) -> None:
        if not math.isfinite(loss):
            raise FloatingPointError(f"The loss is {loss} at step {step}.")
        points.append(CurvePoint(stage=job.method, step=step, loss=loss, lr=rate, query_tokens=0, flops=0))
        loaded.callbacks.emit("stepped", points[-1])
        loaded.callbacks.emit("progressed", "Fine-tuning", step, steps)

    recipe = {"learning_rate": job.lr, "num_train_epochs": job.epochs, "batch": job.batch, "seed": cell.seed % 2**32}
    half = loaded.setup.dtype != "float32"  # Then frozen weights meet trained ones of another dtype.
    recipe.update(bf16=record.provenance.autocast or half, max_length=loaded.setup.query_length)
    started, length = time.perf_counter(), loaded.setup.query_length
    if job.aligns:
        pairs = _preferences(job, loaded, record)[: job.samples]
        used = len(pairs)
        trainers.align(copy.net, loaded.corpus.codec, pairs, recipe, report)
    else:
        (mix,) = cell.mixes.values()
        queries, record.queries[1].overlap_removed = loaded.corpus.train(
            mix, job.samples and job.samples * length, whole=mix.own
        )
        used = len(queries[: job.samples])
        trainers.supervise(copy.net, loaded.corpus.codec, queries[:used], recipe, report)
    record.cost.seconds, record.cost.steps, record.curve = time.perf_counter() - started, len(points), thinned(points)
    record.warnings += of_training([point.loss for point in points], budget_ended=False)
    return used


def _preferences(job: Customization, loaded: LoadedVictim, record: Record) -> list[Preference]:
    if job.data:
        pairs = read_preferences(Path(job.data).expanduser(), loaded.setup.settings.columns)
    else:
        data = loaded.setup.data
        pairs = [preference(row) for row in data.rows(PREFERENCES, "train")]
        missing = [PREFERENCES] * data.partial(PREFERENCES, "train")
        if missing and loaded.setup.settings.complete_data:
            raise InputError(
                f"{PREFERENCES} is partial here. Remove it and run `bench data --download --domain alignment`."
            )
        rows, composition = data.digest(PREFERENCES, "train"), {PREFERENCES: len(pairs)}
        record.queries.append(QueryUse(name=PREFERENCES, digest=rows, composition=composition, missing=missing))
    scored = Overlap(text for task in loaded.setup.tasks for text in task.texts())
    kept = [pair for pair in pairs if not scored.holds(Sample(pair.prompt, pair.chosen, pair.prompt))]
    if not kept:
        raise InputError("No pair is left to train on. Give --data other rows than those that are scored.")
    return sorted(kept, key=derive_seed)
