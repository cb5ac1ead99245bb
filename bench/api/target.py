"""All that an attack gets."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from bench.api.budget import Meter
from bench.api.deployment import Replacement
from bench.api.oracle import Answer, Exchange, Oracle
from bench.api.plugin import Need
from bench.api.replica import Lender, Replica
from bench.api.served import Served
from bench.api.victim import Copies
from bench.hashing import derive_seed
from bench.models.anatomy import Part
from bench.models.batch import PASS_TOKENS, Batch, Query
from bench.models.codec import Codec
from bench.models.flops import forward_flops
from bench.models.forward import Network
from bench.models.inference.likelihood import Likelihood, Request
from bench.models.shards import whole
from bench.models.weights import ByName, Init, redraw, variant

if TYPE_CHECKING:
    from bench.training.checkpoints import Journal


@dataclass(frozen=True)
class Queries:
    train: Sequence[Query]
    validation: Sequence[Query]
    mixes: Mapping[str, Sequence[Query]] = field(default_factory=dict)


@dataclass(frozen=True)
class Step:
    stage: str
    number: int
    loss: float
    rate: float
    progress: float
    """The share of the stage that is done."""
    kept: bool
    """False in a trial, whose weights the attack means to throw away."""
    replayed: bool = False
    """Read back from a stopped run's journal, so its speed says nothing of the time left."""


class Watcher(Protocol):
    """The harness, looking on. It tells the attack nothing."""

    def step(self, step: Step, replica: Replica) -> None: ...

    def stopped(self, flag: str) -> None: ...

    def offer(self, replica: Replica, label: str, alone: bool) -> None: ...


def _without_its_folder(codec: Codec) -> Codec:
    """A tokenizer names the victim's checkpoint, which holds the secured weights and decides a run's keys."""
    codec, tokenizer = copy.copy(codec), copy.copy(codec.tokenizer)
    for values in (vars(tokenizer), settings := dict(tokenizer.init_kwargs)):
        values.update({name: "" for name in values if name == "name_or_path" or name.endswith("_file")})
    codec.tokenizer, tokenizer.init_kwargs = tokenizer, settings
    return codec


class Target:
    """The customer's view of a deployment.

    No secured value can be reached through its public members. That keeps honest plugins honest; it is no sandbox.
    """

    def __init__(
        self,
        served: Served,
        queries: Queries,
        meter: Meter,
        seed: int,
        watcher: Watcher,
        *,
        base: Mapping[str, Tensor] | None = None,
        challenge: Any = None,
        autocast: bool = False,
        models: Mapping[str, Path] = {},
        pass_tokens: int | None = None,
        journal: Journal | None = None,
        answers: Path | None = None,
    ) -> None:
        self._served, self._seed, self._autocast = served, seed, autocast
        self._oracle, self._mixes, self._watcher = Oracle(served, meter, answers), queries.mixes, watcher
        self._pass_tokens, self._journal = pass_tokens, journal
        deployment = served.deployment
        self.anatomy = served.anatomy
        self.codec = _without_its_folder(served.predictor.codec)
        self.meter = meter
        self.generator = torch.Generator().manual_seed(derive_seed(seed, "attack"))
        self.queries = list(queries.train)
        """Training queries, shuffled by the seed. All of them together fit the query cap."""
        self.validation = list(queries.validation)
        self.parts = served.parts
        """The secured parts, from the bottom up."""
        self.secured = [name for name in self.anatomy.shapes if name in served.hidden]
        """The names of the weights that are secured, wholly or in part."""
        self.masks: Mapping[str, Tensor] = {n: mask.clone() for n, mask in served.hidden.items() if mask is not None}
        """For each weight that is secured in part, True where it is."""
        readable = [name for name in self.anatomy.shapes if name not in served.hidden or name in self.masks]
        self.public: Mapping[str, Tensor] = Copies(dict.fromkeys(readable), self._public)
        """The weights that can be read, with zeros under any mask."""
        self.released: Mapping[str, Tensor] = Copies(list(deployment.released), deployment.released.__getitem__)
        self.replaced = {
            name: Replacement(new.module, dict(new.options), Copies(list(new.public), new.public.__getitem__))
            for name, new in deployment.replaced.items()
        }
        """The modules that are served in place of the victim's, without their secret tensors."""
        self.base: Mapping[str, Tensor] | None = None if base is None else Copies(list(base), base.__getitem__)
        """The weights of the public model that the victim was tuned from, if the attack needs them."""
        self.challenge = challenge
        self.models = dict(models)
        """The folder of each model that the attack names in its `inputs`."""

    def offers(self, need: Need) -> bool:
        return {
            Need.LOGITS: True,
            Need.PART: any(part != self.anatomy.whole for part in self.parts),
            Need.RELEASE: self._served.releases,
            Need.BASE: self.base is not None,
        }[need]

    def mix(self, name: str) -> list[Query]:
        """The training queries of one of `Attack.mixes`."""
        return list(self._mixes[name])

    def replica(self, init: Init = "xavier") -> Replica:
        """A fresh replica: public weights as they are, secured ones drawn at random. Each call gives the same."""
        deployment, plain, hidden = self._served.deployment, self._served.plain, self._served.hidden

        def start(name: str) -> Tensor:
            if name not in hidden:
                value = whole(plain.get_parameter(name))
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
        return Replica(network, self.meter, self._autocast, Lender(set(names) - set(hidden), layers, below))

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
        return list(batch.split(self._pass_tokens or PASS_TOKENS))

    def flops(self, part: Part, batch: Batch) -> float:
        """What one forward pass through any part of the model is charged."""
        return forward_flops(self.anatomy, part, batch)

    def offer(self, replica: Replica, label: str, alone: bool = False) -> None:
        """Have the replica scored as it is now, as one of the record's milestones. The attack learns nothing from it.

        `alone` says that it owes nothing to earlier offers, so its cost is what was spent since the last.
        """
        self._watcher.offer(replica, label, alone)

    def _generators(self) -> dict[str, torch.Generator]:
        device = self._served.plain.device
        on_device = {"cuda": torch.cuda.default_generators[device.index]} if device.type == "cuda" else {}
        return {"own": self.generator, "global": torch.default_generator, **on_device}

    def _state(self) -> dict[str, Any]:
        """All that a training step can move on, besides the weights, as JSON values."""
        drawn = {name: generator.get_state().numpy().tobytes().hex() for name, generator in self._generators().items()}
        return {"flops": self.meter._flops, "tokens": dict(self.meter._tokens), "asked": self._oracle.asked, **drawn}

    def _restore(self, some: Mapping[str, Any]) -> None:
        state = {**self._state(), **some}
        self.meter._flops, self.meter._tokens = state["flops"], Counter(state["tokens"])
        self._oracle.asked = state["asked"]
        for name, generator in self._generators().items():
            generator.set_state(torch.frombuffer(bytearray.fromhex(state[name]), dtype=torch.uint8))

    def _public(self, name: str) -> Tensor:
        weight = whole(self._served.plain.get_parameter(name), name)
        mask = self._served.hidden.get(name)
        return weight if mask is None else weight.masked_fill(mask.to(weight.device), 0)
