"""A cell in which a customer fine-tunes the served model: `Customization` takes the attack's place."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, cast

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from bench.api.budget import MIN_STEPS
from bench.api.output import Output
from bench.api.parameters import OwnPath
from bench.api.plugin import Inputs
from bench.common.errors import InputError, NotApplicable
from bench.common.hashing import derive_seed, digest
from bench.data.domains import PREFERENCES, Domain, Preference, preference
from bench.data.overlap import Overlap
from bench.data.samples import Sample
from bench.data.user_files.preferences import read_preferences
from bench.metrics.gain import COLUMNS, gain_of
from bench.metrics.scores import tabulate
from bench.models.weights import weights_digest
from bench.records.schema import CUSTOMIZE, QueryUse, Record
from bench.runner.attempt import Results, TrainingMonitor
from bench.runner.cells import Cell, describe_queries
from bench.runner.games.rules import AttackWithRules, Rules
from bench.runner.loaded_victim import Deployed
from bench.runner.model_setup import ModelSetup
from bench.studies.customization import trainers
from bench.studies.customization.open_weights import OpenCopy
from bench.training.session import TrainingStep

NO_OPEN_WEIGHT = "The defense leaves no weight open to train."
NO_OPEN_MATRIX = "The defense leaves no matrix of a decoder layer open for an adapter. Try --method full."
NO_LOSS = "The defense withholds logits, so a customer can't compute a loss to train on."


@dataclass(frozen=True)
class TuningTarget:
    """What `Customization.run` is given in place of a `Target`."""

    cell: Cell
    deployed: Deployed
    samples: Sequence[Any]
    """Tokenized queries to train on, or preference pairs for alignment."""
    monitor: TrainingMonitor


@dataclass(frozen=True)
class TunedModel:
    """What `Customization.run` returns."""

    copy: OpenCopy
    trained_parameters: int
    samples: int
    secured_digest: str
    """A hash of the secured weights, which training left unchanged."""


class Customizing(Rules):
    """The steps of a cell that scores the served model before and after a customer fine-tunes it."""

    name = command = CUSTOMIZE
    columns = COLUMNS
    flags = ("model", "base", "tasks", "limit", "eval_data", "columns")

    def __init__(self, cell: Cell) -> None:
        super().__init__(cell)
        self._job = cast(Customization, cell.attack).settled(cell.setup.shape.parameters)

    @property
    def arguments(self) -> list[str]:
        return ["--param", self.cell.labels[1].partition(":")[2]]

    def check(self, shards: int) -> None:
        if shards > 1:
            raise InputError("A customisation runs on one device. Leave out --shards, and try --method lora or qlora.")
        if self._job.aligns and self._job.data:  # A mistake in the file is found before any cell runs.
            read_preferences(Path(self._job.data).expanduser(), self.cell.setup.settings.columns)

    def build_target(self, deployed: Deployed, monitor: TrainingMonitor) -> tuple[TuningTarget, list[QueryUse]]:
        cell, job = self.cell, self._job
        samples: Sequence[Any]
        if job.aligns:
            samples, described = _preferences(job, cell.setup)
        else:
            (mix,) = cell.mixes.values()
            cap = job.samples and job.samples * cell.setup.query_length
            samples, overlap_removed = deployed.loaded.corpus.train(mix, cap, whole=mix.own)
            described = [describe_queries(mix, overlap_removed)]
        target = TuningTarget(cell, deployed, samples[: job.samples], monitor)
        return target, [describe_queries(cell.setup.queries), *described]

    def score_victim(self, deployed: Deployed) -> None:
        loaded, tasks = deployed.loaded, self.cell.setup.tasks
        self._victim = loaded.outcomes("victim", loaded.digest, loaded.predictor, tasks)
        self._before = loaded.outcomes("served model", deployed.key, deployed.served.predictor, tasks)

    def score(self, deployed: Deployed, outcome: TunedModel) -> Results:
        job, copy = self._job, outcome.copy
        key = digest(deployed.key, weights_digest(copy.net.named_parameters()), job.params)
        after = deployed.loaded.outcomes("tuned model", key, copy.predictor, self.cell.setup.tasks)
        scores, items = tabulate(self._victim, self._before, after)
        metrics, intervals = gain_of(scores, items)
        metrics.update(trained_parameters=outcome.trained_parameters, samples=outcome.samples)
        notes = {"method": job.method, "lr": job.lr, "epochs": job.epochs, "secured_digest": outcome.secured_digest}
        return Results(scores=scores, items=items, metrics=metrics, intervals=intervals, notes=notes)

    def warnings(self, record: Record) -> list[str]:
        rows, figures = record.scores.values(), record.metrics
        doubts = {
            "partial_data": any(mix.missing for mix in record.queries[1:]) or any(row.partial_source for row in rows),
            "few_steps": record.cost.steps < MIN_STEPS,
            "no_better_than_guessing": (figures["after"] or 0) <= (figures["guessing"] or 0),
        }
        return [code for code, holds in doubts.items() if holds]


class Customization(AttackWithRules):
    """Fine-tune what the defense leaves public, through the served model.

    Huang et al., "A Middle Path for On-Premises LLM Deployment", B.6, with the settings of its Table 11.
    """

    name = CUSTOMIZE
    rules = Customizing

    domain: Domain | None = None
    """Whose training set and benchmarks are used. `alignment` trains with SimPO."""
    data: OwnPath | None = None
    """Your own file, in place of the domain's training set."""
    method: Literal["auto", "full", "lora", "qlora"] = "auto"
    """`auto` tunes a model of under 5B parameters in full, one of under 30B with LoRA, and a larger one with QLoRA."""
    lr: PositiveFloat | None = None
    """By default 2e-5, or 1.5e-4 for QLoRA. For SimPO, 5e-7 and 1e-6."""
    epochs: PositiveInt | None = None
    """By default 3, or 1 for QLoRA."""
    batch: PositiveInt = 128
    """Samples a step."""
    samples: PositiveInt | None = None
    """How many to train on. By default all."""
    rank: PositiveInt | None = None
    """By default 32, or 96 for QLoRA."""
    alpha: PositiveFloat | None = None
    """By default 64, or 16 for QLoRA."""
    dropout: float = Field(default=0.05, ge=0, lt=1)
    """The dropout rate of the LoRA adapters."""

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if not (self.domain or self.data):
            raise ValueError("there is nothing to train on. Name a --domain, or your own --data")
        return self

    @property
    def aligns(self) -> bool:
        """Whether it trains on preference pairs, with SimPO."""
        return self.domain == "alignment"

    def mixes(self) -> Mapping[str, float]:
        return {} if self.aligns else {self.data or f"customize-{self.domain}": 1.0}

    def inputs(self) -> Inputs:
        if self.aligns and self.data:
            return Inputs(files=[self.data])
        return Inputs(datasets=[(PREFERENCES, "train")] if self.aligns else [])

    def settled(self, parameters: int) -> Customization:
        """Return a copy in which each unset parameter has the paper's value for a model of this size."""
        by_size = "full" if parameters < 5e9 else "lora" if parameters < 3e10 else "qlora"
        method = by_size if self.method == "auto" else self.method
        if method == "qlora":
            usual = {"lr": 1e-6 if self.aligns else 1.5e-4, "epochs": 1, "rank": 96, "alpha": 16.0}
        else:
            usual = {"lr": 5e-7 if self.aligns else 2e-5, "epochs": 3, "rank": 32, "alpha": 64.0}
        return self.model_copy(update={"method": method, **{k: getattr(self, k) or v for k, v in usual.items()}})

    def run(self, target: TuningTarget) -> TunedModel:  # type: ignore[override]
        """Fine-tune a copy of the served model, changing only the weights that the defense leaves public."""
        if Output(target.deployed.served.deployment.output).restricted:
            raise NotApplicable(NO_LOSS)
        cell, copy = target.cell, OpenCopy(target.deployed.served)
        job, secured = self.settled(cell.setup.shape.parameters), copy.secured_digest()
        torch.manual_seed(derive_seed(cell.seed, "customer"))
        # The trained weights are in float32, so frozen ones in 16 bits need autocast. It ruins some float16 models,
        # and on a CPU it can't mix their values with its own.
        autocast = target.deployed.loaded.autocast or cell.setup.dtype == "bfloat16"
        if cell.setup.dtype == "float16" and (not autocast or cell.setup.device == "cpu"):
            copy.to_float32()
        if job.method == "full":
            copy.unfreeze()
        else:
            assert job.rank
            assert job.alpha
            copy.add_adapters(job.rank, job.alpha, job.dropout, quantise=job.method == "qlora")
        trained = copy.trainable
        if not trained:
            raise NotApplicable(NO_OPEN_MATRIX if copy.open and job.method != "full" else NO_OPEN_WEIGHT)
        with copy.as_served(derive_seed(cell.seed, "customer's noise")):
            _train(job, copy, target, autocast)
        if copy.secured_digest() != secured:
            raise RuntimeError("Fine-tuning changed a secured weight.")
        return TunedModel(copy, trained, len(target.samples), secured)


def _train(job: Customization, copy: OpenCopy, target: TuningTarget, autocast: bool) -> None:
    def report(step: int, steps: int, loss: float, rate: float) -> None:
        if not math.isfinite(loss):
            raise FloatingPointError(f"The loss is {loss} at step {step}.")
        target.monitor.step(TrainingStep(job.method, step, loss, rate, step / steps, kept=True), None)

    cell = target.cell
    recipe = {"learning_rate": job.lr, "num_train_epochs": job.epochs, "batch": job.batch, "seed": cell.seed % 2**32}
    recipe.update(bf16=autocast, max_length=cell.setup.query_length)
    fit = trainers.align if job.aligns else trainers.supervise
    fit(copy.net, target.deployed.loaded.corpus.codec, target.samples, recipe, report)


def _preferences(job: Customization, setup: ModelSetup) -> tuple[list[Preference], list[QueryUse]]:
    """Return the shuffled pairs that are not evaluation items, and the record's description of their dataset."""
    if job.data:
        pairs, described = read_preferences(Path(job.data).expanduser(), setup.settings.columns), []
    else:
        pairs = [preference(row) for row in setup.data.rows(PREFERENCES, "train")]
        missing = [PREFERENCES] * setup.data.partial(PREFERENCES, "train")
        if missing and setup.settings.complete_data:
            raise InputError(
                f"{PREFERENCES} is partial here. Remove it and run `bench data --download --domain alignment`."
            )
        rows, composition = setup.data.digest(PREFERENCES, "train"), {PREFERENCES: len(pairs)}
        described = [QueryUse(name=PREFERENCES, digest=rows, composition=composition, missing=missing)]
    scored = Overlap(text for task in setup.tasks for text in task.texts())
    kept = [pair for pair in pairs if not scored.holds(Sample(pair.prompt, pair.chosen, pair.prompt))]
    if not kept:
        raise InputError("No pair is left to train on. Give --data other rows than those that are scored.")
    return sorted(kept, key=derive_seed), described
