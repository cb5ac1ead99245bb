"""All that an attack gets."""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.api.budget import Meter
from bench.api.deployment import Replacement
from bench.api.enclave import Disguised, disguised, is_product
from bench.api.needs import Need, offered
from bench.api.replica import Replica, SharedWeights
from bench.api.victim import Copies
from bench.common.hashing import derive_seed
from bench.models.anatomy import Part
from bench.models.batch import PASS_TOKENS, Batch, Query
from bench.models.codec import Codec
from bench.models.cpu.matmul import widens
from bench.models.flops import forward_flops
from bench.models.forward import Network
from bench.models.inference.likelihood import Likelihood, Request
from bench.models.shards import is_sharded, whole
from bench.models.weights import ByName, Init, redraw, variant
from bench.serving.oracle import Answer, Exchange, Oracle
from bench.serving.served import ServedModel
from bench.training.checkpoint_store import CheckpointStore
from bench.training.session import Session, TrainingCallback


@dataclass(frozen=True)
class Queries:
    train: Sequence[Query]
    validation: Sequence[Query]
    mixes: Mapping[str, Sequence[Query]] = field(default_factory=dict)


def _without_its_folder(codec: Codec) -> Codec:
    """A tokenizer names the victim's checkpoint, which holds the secured weights and decides a run's keys."""
    codec, tokenizer = copy.copy(codec), copy.copy(codec.tokenizer)
    for values in (vars(tokenizer), settings := dict(tokenizer.init_kwargs)):
        values.update({name: "" for name in values if name == "name_or_path" or name.endswith("_file")})
    codec.tokenizer, tokenizer.init_kwargs = tokenizer, settings
    return codec


class _Disguises(UserDict[str, Disguised]):
    """Each look-up gives a copy of the matrix, so the served one can't be changed through it."""

    def __getitem__(self, name: str) -> Disguised:
        return replace(self.data[name], public=self.data[name].public.clone())


class Target:
    """The customer's view of a deployment.

    No secured value can be reached through its public members. That keeps honest plugins honest; it is no sandbox.
    """

    def __init__(
        self,
        served: ServedModel,
        queries: Queries,
        meter: Meter,
        seed: int,
        monitor: TrainingCallback,
        *,
        base: Mapping[str, Tensor] | None = None,
        challenge: Any = None,
        autocast: bool = False,
        models: Mapping[str, Path] = {},
        pass_tokens: int | None = None,
        checkpoints: CheckpointStore | None = None,
        answers: Path | None = None,
    ) -> None:
        self._served, self._seed, self._autocast = served, seed, autocast
        self._oracle, self._mixes = Oracle(served, meter, answers), queries.mixes
        deployment = served.deployment
        self.anatomy = served.anatomy
        self.codec = _without_its_folder(served.predictor.codec)
        self.meter = meter
        self.generator = torch.Generator().manual_seed(derive_seed(seed, "attack"))
        device, checkpoints = served.plain.device, checkpoints or CheckpointStore()
        self._session = Session(meter, self._oracle, self.generator, device, monitor, checkpoints, pass_tokens)
        self.queries = list(queries.train)
        """Training queries, shuffled by the seed. All of them together fit the query cap."""
        self.validation = list(queries.validation)
        self.parts = served.parts
        """The secured parts, from the bottom up."""
        self.secured = [name for name in self.anatomy.shapes if name in served.secured]
        """The names of the weights that are secured, wholly or in part."""
        self.masks: Mapping[str, Tensor] = {n: mask.clone() for n, mask in served.secured.items() if mask is not None}
        """For each weight that is secured in part, True where it is."""
        readable = [name for name in self.anatomy.shapes if name not in served.secured or name in self.masks]
        self.public: Mapping[str, Tensor] = Copies(dict.fromkeys(readable), self._public)
        """The weights that can be read, with zeros under any mask."""
        self.released: Mapping[str, Tensor] = Copies(list(deployment.released), deployment.released.__getitem__)
        self.replaced = {
            name: Replacement(new.module, dict(new.options), Copies(list(new.public), new.public.__getitem__))
            for name, new in deployment.replaced.items()
        }
        """The modules that are served in place of the victim's, without their secret tensors."""
        self.offloaded: Mapping[str, Disguised] = _Disguises(disguised(served.offloaded))
        """Each weight that is released in disguise, with the kinds of its keys."""
        self.scheme = deployment.scheme if served.releases else None
        """How the release was made. Only keys are secret."""
        self.base: Mapping[str, Tensor] | None = None if base is None else Copies(list(base), base.__getitem__)
        """The weights of the public model that the victim was tuned from, if that is known."""
        self.challenge = challenge
        self.models = dict(models)
        """The folder of each model that the attack names in its `inputs`."""

    def offers(self, need: Need) -> bool:
        part = any(part != self.anatomy.whole for part in self.parts)
        return need in offered(part=part, release=self._served.releases, base=self.base is not None)

    def mix(self, name: str) -> list[Query]:
        """The training queries of one of `Attack.mixes`."""
        return list(self._mixes[name])

    def replica(self, init: Init = "xavier") -> Replica:
        """A fresh replica: public weights as they are, secured ones drawn at random. Each call gives the same."""
        deployment, plain, hidden = self._served.deployment, self._served.plain, self._served.secured

        def start(name: str) -> Tensor:
            if name not in hidden:
                value = whole(plain.get_parameter(name))
                if not is_sharded(plain) and is_product(self.anatomy, name) and widens(plain, name):
                    return value  # It stays in the victim's dtype and memory until the attack writes to it.
            elif deployment.start_from_released and name in self.released:
                value = self.released[name]
            else:
                value = redraw(self.anatomy, name, derive_seed(self._seed, "replica"), init)
            value = value.to(plain.device, torch.float32)
            return value.where(self.masks[name].to(plain.device), self.public[name]) if name in self.masks else value

        names = [name for name, _ in plain.named_parameters()]
        network, layers = Network(variant(plain, ByName(names, start)), self.anatomy), self._oracle.open_layers
        # The served model's own arithmetic is no coarser than the replica's would be.
        below = self._oracle.below if layers and (plain.dtype == torch.float32 or self._autocast) else None
        shared = SharedWeights(set(names) - set(hidden), layers, below)
        return Replica(network, self.meter, self._autocast, shared, self.codec.possible_starts)

    def logits(self, batch: Batch) -> Answer:
        """Query the served model."""
        return self._oracle.logits(batch)

    def observe(self, batch: Batch) -> list[Exchange]:
        """Run the served model up to its last secured part, and see what enters and leaves each."""
        return self._oracle.observe(batch)

    def query(self, part: Part, batch: Batch, inputs: Tensor | None = None) -> Answer:
        """Run one of `parts` on any `[tokens, width]` inputs. `batch` says where each sequence starts."""
        return self._oracle.query(part, batch, inputs)

    def generate(self, prompts: Sequence[Query], tokens: int, temperature: float = 0.0) -> list[Query]:
        """Each prompt with the served model's continuation as its answer. All `tokens` are charged, used or not."""
        return self._oracle.generate(prompts, tokens, temperature, self.generator)

    def likelihoods(self, requests: Sequence[Request]) -> list[Likelihood]:
        """The served model's log-probability of each continuation. An opening that requests share is charged once."""
        return self._oracle.likelihoods(requests)

    def passes(self, batch: Batch) -> list[Batch]:
        """The batch in pieces of at most `pass_tokens`, to bound the memory of gradients taken outside `train`."""
        return list(batch.split(self._session.pass_tokens or PASS_TOKENS))

    def flops(self, part: Part, batch: Batch) -> float:
        """What one forward pass through any part of the model is charged."""
        return forward_flops(self.anatomy, part, batch)

    def offer(self, replica: Replica, label: str, alone: bool = False) -> None:
        """Have the replica scored as it is now, as one of the record's milestones. The attack learns nothing from it.

        `alone` says that it owes nothing to earlier offers, so its cost is what was spent since the last.
        """
        self._session.monitor.offer(replica, label, alone)

    def _public(self, name: str) -> Tensor:
        weight = whole(self._served.plain.get_parameter(name), name)
        mask = self._served.secured.get(name)
        return weight if mask is None else weight.masked_fill(mask.to(weight.device), 0)


def session_of(target: Target) -> Session:
    """For the training loop. It is no member, since its watcher can reach the victim."""
    return target._session
