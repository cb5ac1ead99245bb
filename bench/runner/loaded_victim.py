"""Hold a victim in memory, deploy defenses on it, and cache the scores that its cells share."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from bench.api.deployment import Deployment
from bench.api.plugin import Defense
from bench.api.victim import Context, Victim
from bench.common import distributed
from bench.common.cache_kinds import ResultsCache
from bench.common.errors import InputError
from bench.common.fingerprint import harness_digest
from bench.common.hashing import digest
from bench.metrics.fidelity import Fidelity
from bench.models.batch import Query
from bench.models.codec import Codec
from bench.models.forward import Network, examine
from bench.models.inference.lower_states import LowerStates
from bench.models.inference.predictor import Predictor
from bench.models.loading.networks import load_network, load_sharded, with_rows
from bench.models.weights import LazyTensors, copy_with_weights, weights_digest
from bench.runner.callbacks import Callbacks
from bench.runner.corpus import Corpus
from bench.runner.model_setup import ModelSetup
from bench.runner.plugin_code import source_digest
from bench.runner.specs import identity
from bench.serving.cipher.mode import CipherMode
from bench.serving.keys import Key
from bench.serving.served import ServedModel
from bench.tasks.task import Outcome, Task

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
) -> ServedModel:
    """Call a defense's `protect`, and return the served model. Its random draws are seeded from the secret `key`.

    `CipherMode` makes torch's random draws come from a cipher, so that a customer can't predict them. It doesn't cover
    numpy's or Python's draws, or those of a generator that the defense seeds itself.
    """
    victim, generator = Victim(network, codec, base), key.branch("context").generator()
    with (
        key.branch("global").in_global_generators(),
        redirect_stdout(sys.stderr),
        CipherMode(key.branch("cipher"), generator) as mode,
        watch(mode),
    ):
        deployment = defense.protect(victim, context(generator))
    if not isinstance(deployment, Deployment):
        raise TypeError(f"{defense.name}'s protect() returned {type(deployment).__name__}, not a Deployment.")
    # `stream` numbers a transform's noise. It can be a constant, because the secret `noise_key` seeds that noise too.
    served = ServedModel(network, codec, replace(deployment, scheme=deployment.scheme or defense.name), stream=0)
    served.predictor = replace(served.predictor, noise_key=key.branch("noise"))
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
        self.victim = Victim(self.network, corpus.codec, self.base_on_demand())
        self.predictor = Predictor(self.network.net, corpus.codec)
        self.digest = self.key_of(self.predictor)
        self._shared: dict[type, Any] = {}
        self._lower: LowerStates | None = None
        self._deployed: tuple[str, ServedModel] | None = None

    def with_weights(self, weights: Mapping[str, Tensor]) -> LoadedVictim:
        """Return another victim that has these weights in place of this one's, and shares the rest."""
        net = self.network.net
        changed = copy_with_weights(net, {name: value.to(net.device, net.dtype) for name, value in weights.items()})
        return LoadedVictim(self.setup, self.corpus, self.callbacks, Network(changed, self.network.anatomy))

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
        """Hash a model that has the victim's architecture, by its weights and by the start token that it prepends."""
        opening = [model.codec.start, model.codec.forces_start and model.codec.chat]
        return digest(self.setup.source.digest, weights_digest(model.net.named_parameters()), opening)

    @property
    def intact(self) -> bool:
        """Whether the victim's weights are still those that were loaded. In a sharded cell, all ranks must ask."""
        return self.key_of(self.predictor) == self.digest

    def check_intact(self) -> None:
        if not self.intact:
            raise RuntimeError("A plugin changed the victim's weights.")

    @cached_property
    def secret(self) -> Key:
        """A secret key from the victim's checkpoint. Other secrets derive from it, because a run's seed is public."""
        return Key.of_checkpoint(self.setup.source)

    def context(self, *stream: object) -> Context:
        """Return a `Context` whose generator is seeded by the victim's secret and by `stream`."""
        return self._context(self.secret.branch("context", *stream).generator())

    def _context(self, generator: torch.Generator) -> Context:
        def remember(key: str, compute: Callable[[], object]) -> object:
            full = digest(key, self.digest, harness_digest("api"))
            return self.setup.store.remember(ResultsCache.MEASUREMENTS, full, compute)

        return Context(self.network, self.corpus, generator, remember, partial(self.callbacks.emit, "progressed"))

    def serve(self, defense: Defense, key: Key, watch: Watch = nullcontext) -> ServedModel:
        """Apply a defense with this secret key, without caching the result."""
        return serve(defense, self.network, self.corpus.codec, self._context, key, self.base_on_demand(), watch)

    def deploy(self, defense: Defense, seed: int) -> tuple[str, ServedModel]:
        """Apply a defense, and return a hash of the served function and the served model. The last one is cached."""
        name = digest(self.digest, identity(defense), source_digest(defense), seed)
        if self._deployed is None or self._deployed[0] != name:
            self._deployed = None
            self._deployed = (name, self.serve(defense, self.secret.branch("defense", seed)))
        served = self._deployed[1]
        if served.is_victim:
            return self.digest, served
        tensors = [*served.predictor.net.named_parameters(), *served.predictor.net.named_buffers()]
        for module, new in served.deployment.replaced.items():
            tensors += [(f"{module}.{key}", value) for key, value in {**new.public, **new.secret}.items()]
        options = {module: dict(new.options) for module, new in served.deployment.replaced.items()}
        transform = served.deployment.transform
        return digest(name, weights_digest(tensors), options, transform and transform.model_dump(mode="json")), served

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

        full = digest(key, task.name, task.identity(), harness_digest("tasks"))
        return {row: Outcome(**outcome) for row, outcome in self.setup.store.remember(ResultsCache.SCORES, full, score)}

    @cached_property
    def windows(self) -> list[Query]:
        """The held-out prose on which a model's logits are compared with the victim's."""
        return self.corpus.prose(self.setup.settings.fidelity_tokens, "fidelity")

    @cached_property
    def fidelity(self) -> Fidelity:
        return Fidelity(self.network, self.windows)

    def base_on_demand(self) -> Mapping[str, Tensor] | None:
        """Return the base's weights as a mapping that loads them on its first read, or None if there is no base."""
        loaded = cache(self.base_weights)
        return LazyTensors(self.network.anatomy.shapes, lambda name: loaded()[name]) if self.setup.base else None

    def base_weights(self) -> dict[str, Tensor]:
        """Load the base's weights on the CPU, resized to the victim's vocabulary."""
        assert self.setup.base
        net = load_network(self.setup.base, "cpu", self.setup.dtype)
        return with_rows(dict(net.named_parameters(remove_duplicate=False)), self.network.anatomy.shapes)
