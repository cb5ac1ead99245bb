"""Hold a victim in memory, deploy defenses on it, and cache the scores that its cells share."""

from __future__ import annotations

import gc
import logging
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from bench.api.deployment import Deployment
from bench.api.plugin import Defense
from bench.api.victim import Context, Victim, with_training
from bench.common import distributed
from bench.common.cache_kinds import ResultsCache
from bench.common.errors import InputError
from bench.common.fingerprint import harness_digest
from bench.common.hashing import digest
from bench.metrics.fidelity import Fidelity
from bench.models.batch import Query
from bench.models.codec import Codec
from bench.models.device_policy import policy_for
from bench.models.forward import Network, examine
from bench.models.inference.lower_states import LowerStates
from bench.models.inference.predictor import Predictor
from bench.models.loading.networks import load_mapped, load_network, load_sharded, with_rows
from bench.models.weights import LazyTensors, copy_with_weights, weight_checksums
from bench.runner.callbacks import Callbacks
from bench.runner.corpus import Corpus
from bench.runner.defense_training import Trainer
from bench.runner.model_setup import ModelSetup
from bench.runner.plugin_code import source_digest
from bench.runner.specs import identity
from bench.serving.cipher.mode import CipherMode
from bench.serving.keys import Key
from bench.serving.served import ServedModel
from bench.tasks.task import Outcome, Task
from bench.training.autocast import tolerates_autocast
from bench.training.progress import ProgressMonitor
from bench.training.reference_card import ReferenceCard

log = logging.getLogger(__name__)

T = TypeVar("T")
Watch = Callable[[CipherMode], AbstractContextManager[object]]
"""Returns a context manager to wrap `Defense.protect` in, with which `bench check` observes its random draws."""


def serve(
    defense: Defense,
    network: Network,
    codec: Codec,
    context: Callable[[torch.Generator], Context],
    key: Key,
    base: Mapping[str, Tensor] | None,
    watch: Watch = nullcontext,
    trainer: Trainer | None = None,
) -> ServedModel:
    """Call a defense's `protect`, and return the served model. Its random draws are seeded from the secret `key`.

    `CipherMode` makes torch's random draws come from a cipher, so that a customer can't predict them. It doesn't cover
    numpy's or Python's draws, or those of a generator that the defense seeds itself. Without a `trainer`, a defense
    that trains does so on the context's prose, and nothing is stored.
    """
    victim, generator = Victim(network, codec, base), key.branch("context").generator()
    given = context(generator)
    trainer = trainer or Trainer(network, codec, given.prose)
    with (
        key.branch("global").in_global_generators(),
        redirect_stdout(sys.stderr),
        CipherMode(key.branch("cipher"), generator) as mode,
        watch(mode),
    ):
        deployment = defense.protect(victim, with_training(given, trainer))
    if not isinstance(deployment, Deployment):
        raise TypeError(f"{defense.name}'s protect() returned {type(deployment).__name__}, not a Deployment.")
    # `stream` numbers a transform's noise. It can be a constant, because the secret `noise_key` seeds that noise too.
    served = ServedModel(network, codec, replace(deployment, scheme=deployment.scheme or defense.name), stream=0)
    served.predictor = replace(served.predictor, noise_key=key.branch("noise"))
    served.training_flops = trainer.flops
    return served


@dataclass(frozen=True)
class Deployed:
    """A victim with a defense applied to it."""

    loaded: LoadedVictim
    key: str
    """A hash of the function that is served, under which its scores are cached."""
    served: ServedModel


class LoadedVictim:
    """A victim in memory, with its tokenized data. All the cells on one model share it."""

    def __init__(self, setup: ModelSetup, corpus: Corpus, callbacks: Callbacks, network: Network | None = None) -> None:
        self.setup, self.corpus, self.callbacks = setup, corpus, callbacks
        load = load_sharded if distributed.world_size() > 1 else load_network
        self.network = network or examine(load(setup.source, setup.device, setup.dtype))
        self._base = _base_on_demand(setup, self.network)
        self.victim = Victim(self.network, corpus.codec, self._base)
        self.predictor = Predictor(self.network.net, corpus.codec)
        self.digest = digest(setup.source.digest, setup.dtype, _opening(corpus.codec))
        """The victim's name in caches and records. It comes from its files, and is the same on every device."""
        self._checksums = dict(weight_checksums(self.network.net.named_parameters()))
        self.before_training: Callable[[], None] = lambda: None
        """Is called when a defense is about to train, because its training is not stored."""
        self._shared: dict[type, Any] = {}
        self._lower: LowerStates | None = None
        self._deployed: tuple[str, tuple[str, ServedModel]] | None = None

    def with_weights(self, weights: Mapping[str, Tensor]) -> LoadedVictim:
        """Return another victim that has these weights in place of this one's, and shares the rest."""
        net = self.network.net
        changed = copy_with_weights(net, {name: value.to(net.device, net.dtype) for name, value in weights.items()})
        other = LoadedVictim(self.setup, self.corpus, self.callbacks, Network(changed, self.network.anatomy))
        other.digest = self.key_of(other.predictor)
        return other

    def once(self, kind: type[T], make: Callable[[], T]) -> T:
        """Return this victim's one object of the class `kind`, calling `make` to create it the first time."""
        if kind not in self._shared:
            self._shared[kind] = make()
        return cast(T, self._shared[kind])

    def sharing(self, model: Predictor, layers: int) -> Predictor:
        """Return the model, set to reuse the victim's cached activations if their first `layers` layers are equal."""
        if not layers or distributed.world_size() > 1:
            return model
        if self._lower is None or self._lower.layers != layers:
            self._lower = LowerStates(self.network.net, self.network.anatomy, layers)
        return replace(model, lower=self._lower) if self._lower.matches_victim(model.net) else model

    def key_of(self, model: Predictor) -> str:
        """Name a model of the victim's architecture by how its weights and its start token differ from the victim's."""
        changed, opening = self._changed(model.net.named_parameters()), _opening(model.codec)
        is_victim = not changed and opening == _opening(self.corpus.codec)
        return self.digest if is_victim else digest(self.digest, changed, opening)

    def _changed(self, tensors: Iterable[tuple[str, Tensor]]) -> list[tuple[str, str]]:
        """Return the names and checksums of those tensors that are not the victim's weights, as they were loaded."""
        return [(name, found) for name, found in weight_checksums(tensors) if found != self._checksums.get(name)]

    def remember(self, kind: ResultsCache, key: object, compute: Callable[[], Any]) -> Any:
        """Return the JSON value that `compute` measures on this victim or a model made from it, cached under `key`.

        The same files can load as other weights, if they have just been replaced or a library merges an adapter
        differently. So the loaded weights' checksums count too.
        """
        return self.setup.store.remember(kind, digest(key, self._checksums), compute)

    @property
    def intact(self) -> bool:
        """Whether the victim's weights are still those that were loaded. In a sharded cell, all ranks must ask."""
        return dict(weight_checksums(self.network.net.named_parameters())) == self._checksums

    def check_intact(self) -> None:
        if not self.intact:
            raise RuntimeError("A plugin changed the victim's weights.")

    @cached_property
    def autocast(self) -> bool:
        """Whether copies train under bfloat16 autocast, as far as the settings, the device and the victim allow."""
        return self.setup.autocast and tolerates_autocast(self.network, self.corpus.codec, self.setup.query_length)

    @cached_property
    def secret(self) -> Key:
        """A secret key from the victim's checkpoint. Other secrets derive from it, because a run's seed is public."""
        return Key.of_checkpoint(self.setup.source)

    def context(self, *stream: object) -> Context:
        """Return a `Context` whose generator is seeded by the victim's secret and by `stream`."""
        return self._context(self.secret.branch("context", *stream).generator())

    def _context(self, generator: torch.Generator) -> Context:
        def remember(key: str, compute: Callable[[], object]) -> object:
            return self.remember(ResultsCache.MEASUREMENTS, [key, self.digest, harness_digest("api")], compute)

        return Context(self.network, self.corpus, generator, remember, partial(self.callbacks.emit, "progressed"))

    def serve(self, defense: Defense, key: Key, watch: Watch = nullcontext) -> ServedModel:
        """Apply a defense with this secret key. Of the result, only what the defense trains is stored."""
        trainer = self._trainer(defense)
        return serve(defense, self.network, self.corpus.codec, self._context, key, self._base, watch, trainer)

    def _trainer(self, defense: Defense) -> Trainer:
        setup, in_full = self.setup, self.setup.settings.full_training
        # The victim is named by its files and dtype, so that an export on another device finds what was judged.
        victim = [self.digest, setup.base and setup.base.digest]
        data = [setup.queries.digest(), setup.calibration_prose]  # A defense may also train on what it asks for itself.
        return Trainer(
            self.network,
            self.corpus.codec,
            self.corpus.training,
            ProgressMonitor(partial(self.callbacks.emit, "progressed")),
            ReferenceCard(math.inf) if in_full else ReferenceCard(),
            seed=self.secret.branch("training").generator().initial_seed(),
            store=setup.store,
            made_by=[victim, data, identity(defense), in_full, source_digest(defense), harness_digest("runner")],
            before_training=self.before_training,
        )

    def deploy(self, defense: Defense, seed: int) -> tuple[str, ServedModel]:
        """Apply a defense, and return a hash of the served function and the served model. The last one is cached."""
        name = digest(self.digest, identity(defense), source_digest(defense), seed)
        if self._deployed and self._deployed[0] != name:
            self._deployed = None
            if policy_for(self.setup.device).accelerator:
                gc.collect()  # A plugin's reference cycle could keep a release as large as the victim on the device.
        if self._deployed is None:
            served = self.serve(defense, self.secret.branch("defense", seed))
            self._deployed = (name, (self._key_of_served(served, name), served))
        return self._deployed[1]

    def _key_of_served(self, served: ServedModel, made_by: str) -> str:
        if served.is_victim:
            return self.digest
        net, replaced, transform = served.predictor.net, served.deployment.replaced, served.deployment.transform
        # A deployment can change the victim's buffers only by replacing their module.
        held = {**dict(net.named_parameters()), **{n: b for n, b in net.named_buffers() if served.is_replaced(n)}}
        given = {
            f"{module}:{key}": value
            for module, new in replaced.items()
            for key, value in {**new.public, **new.secret}.items()
            if value is not held.get(f"{module}.{key}")
        }
        given |= {f"transform:{key}": value for key, value in transform.tensors.items()} if transform else {}
        changed = self._changed({**held, **given}.items())
        options = {module: dict(new.options) for module, new in replaced.items()}
        return digest(made_by, changed, options, transform and transform.model_dump(mode="json"))

    def outcomes(self, role: str, key: str, model: Predictor, tasks: Sequence[Task]) -> dict[str, Outcome]:
        """Score a model on several tasks, and return each task's `Outcome`s by row name."""
        rows: dict[str, Outcome] = {}
        for task in tasks:
            found = self.task_outcomes(role, key, model, task)
            if twice := rows.keys() & found.keys():
                raise InputError(f"Two of the tasks give the row {min(twice)}. Leave one out of --tasks.")
            rows.update(found)
        return rows

    def task_outcomes(self, role: str, key: str, model: Predictor, task: Task) -> dict[str, Outcome]:
        """Score a model on one task, with a cache under the model's hash `key`. `role` names it in progress bars."""

        def score() -> list[tuple[str, object]]:
            advance = partial(self.callbacks.emit, "progressed", f"Scoring the {role} on {task.name}")
            return [(row, outcome.model_dump()) for row, outcome in task.score(model, advance).items()]

        full = [key, task.name, task.identity(), harness_digest("tasks")]
        return {row: Outcome(**outcome) for row, outcome in self.remember(ResultsCache.SCORES, full, score)}

    @cached_property
    def windows(self) -> list[Query]:
        """The held-out prose on which a model's logits are compared with the victim's."""
        return self.corpus.prose(self.setup.settings.fidelity_tokens, "fidelity")

    @cached_property
    def fidelity(self) -> Fidelity:
        return Fidelity(self.network, self.windows)

    def base_on_demand(self) -> Mapping[str, Tensor] | None:
        """Return the base's weights, each put on the victim's device when it is read, or None if there is no base."""
        return self._base


def _opening(codec: Codec) -> list[object]:
    """Return what decides the tokens that a model's codec puts before a text."""
    return [codec.start, codec.forces_start and codec.chat]


def _base_on_demand(setup: ModelSetup, victim: Network) -> Mapping[str, Tensor] | None:
    """Open the base when its first weight is read. Each weight gets the victim's device, dtype and vocabulary."""
    if not (source := setup.base):
        return None
    opened, net, shapes = cache(partial(load_mapped, source, setup.dtype)), victim.net, victim.anatomy.shapes

    def read(name: str) -> Tensor:
        return with_rows(opened().get_parameter(name).detach().to(net.device, net.dtype), shapes[name])

    return LazyTensors(shapes, read)
