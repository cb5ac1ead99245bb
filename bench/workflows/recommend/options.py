"""Lists the defenses that `bench recommend` can choose from, each with its enclave size and published records."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from bench.api.plugin import Defense
from bench.api.registry import Registry
from bench.common.errors import InputError, NotApplicable
from bench.metrics.comparison import FALLBACK_ATTACK, UPPER_REFERENCE
from bench.ranking.collect import published_records
from bench.ranking.standard import auto_is_complete
from bench.records.conditions import subject_of, victim_of
from bench.records.schema import COPY, Record
from bench.records.tracks import AUTO_STOP, figure_of
from bench.runner.cells import Cell
from bench.runner.loaded_victim import LoadedVictim
from bench.runner.provenance import blank_record
from bench.runner.settings import profile_defaults
from bench.runner.specs import identity, label
from bench.serving.enclave_contents import as_stored
from bench.serving.price import price_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Option:
    """A defense with one choice of parameters, and the enclave size that it needs."""

    defense: Defense
    label: str
    megabytes: float
    published: Sequence[Record]
    """The defense's published records if they cover all that `auto` would run, and otherwise empty."""


def options(loaded: LoadedVictim, registry: Registry, megabytes: float) -> list[Option]:
    """List the defenses, configured for an enclave of `megabytes` and for larger ones, the smallest first."""
    setup, anatomy = loaded.setup, loaded.network.anatomy
    dtype, net = getattr(torch, setup.checkpoint_dtype), loaded.network.net
    sizes = (anatomy.layer_weights([layer]) for layer in range(anatomy.num_layers))
    layers = [sum(as_stored(net.get_parameter(name), dtype).nbytes for name in names) / 1e6 for names in sizes]
    reference = registry.defenses.get(UPPER_REFERENCE)(), registry.attacks.get(FALLBACK_ATTACK)()
    own = blank_record(Cell(setup, *reference, seed=0))
    on_this_model = [] if setup.store.refresh else published_records(setup.source.digest)
    published = [record for record in on_this_model if _matches_run(record, own)]
    found: dict[str, Option | None] = {}
    for kind in (kind for kind in registry.defenses.every() if kind.name != UPPER_REFERENCE):
        for params in (params for size in _enclave_sizes(megabytes, layers) for params in kind.choices(layers, size)):
            defense = registry.defenses.create(kind, {**setup.settings.defaults.get(kind.name, {}), **params})
            name = label(defense, profile_defaults(setup.settings.profile))
            if name not in found:
                found[name] = _sized_option(loaded, defense, name, published)
    return sorted(filter(None, found.values()), key=lambda option: option.megabytes)


def _enclave_sizes(megabytes: float, layers: Sequence[float]) -> Iterator[float]:
    """Yield the enclave sizes to try: the vendor's, and then the larger ones that hold 1, 2, 4, ... layers."""
    yield megabytes
    doubling = (max(layers) * 2**power for power in range(len(layers).bit_length()))
    yield from (size for size in doubling if size > megabytes)


def _sized_option(loaded: LoadedVictim, defense: Defense, name: str, published: Sequence[Record]) -> Option | None:
    """Measure the enclave size that a defense needs. Returns None if the defense doesn't apply to the model."""
    dtype = getattr(torch, loaded.setup.checkpoint_dtype)
    own = [r for r in published if (r.defense.name, r.defense.version, r.defense.params) == identity(defense)]
    own = own if auto_is_complete(own) else []
    # Sizing can take minutes. A published size will do for a broken defense, which is never offered.
    if any((figure_of(record) or 0) >= AUTO_STOP for record in own):
        return Option(defense, name, max(r.price["secured_megabytes"] or 0.0 for r in own if r.status == "ok"), own)
    loaded.callbacks.emit("progressed", f"Sizing {name}", 0, 1)
    try:
        prices = [price_of(loaded.deploy(defense, seed)[1], dtype) for seed in loaded.setup.settings.seeds]
    except (NotApplicable, InputError) as error:
        log.info("%s is left out: %s", name, error)
        return None
    return Option(defense, name, max(price["secured_megabytes"] or 0.0 for price in prices), own)


def _matches_run(record: Record, own: Record) -> bool:
    """Whether a published record has the same victim, tasks, dtype, budget and query mix as this run's `own`."""

    def key(one: Record) -> object:
        return victim_of(one), subject_of(one), one.dtype, one.budget, [mix.name for mix in one.queries]

    return record.attack.game == COPY and key(record) == key(own)
