"""Correlate distillation difficulty (DD) with the average distillation ratios (ADR) of stored records."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from statistics import fmean

from pydantic import BaseModel

from bench.api.registry import Registry
from bench.common.errors import InputError
from bench.common.hashing import digest
from bench.records.schema import Record
from bench.runner.loaded_victim import LoadedVictim

MIN_POINTS = 3
"""The fewest points for which a correlation is computed, since any two lie on a line."""


class Point(BaseModel):
    """One set of secured weights, with the mean ADR of the records that secure it."""

    defenses: list[str]
    records: list[str]
    dd: float
    adr: float


class Correlation(BaseModel):
    """The correlation of DD with ADR over the defenses that one attack was run against, in one group of records."""

    group: str
    profile: str
    attack: str
    n: int
    points: list[Point] = []
    pearson: float | None = None
    pearson_p: float | None = None
    spearman: float | None = None
    spearman_p: float | None = None
    reason: str | None = None
    """Why there are no coefficients."""


class _NoDifficulty(Exception):
    """Raised for a record whose deployment has no DD, such as one that changes the model's outputs."""


def correlate(
    loaded: LoadedVictim, registry: Registry, dd: Callable[[Collection[str]], float]
) -> tuple[list[Correlation], dict[str, str]]:
    """Return a correlation for each group and attack on this model, and why each other defense was left out."""
    studies: defaultdict[tuple[str, str], defaultdict[frozenset[str], list[Record]]]
    studies, left_out = defaultdict(lambda: defaultdict(list)), {}
    for record in sorted(loaded.setup.store.records(), key=lambda record: (record.defense.label, record.seed)):
        same_model = record.provenance.model_digest == loaded.setup.source.digest
        if not same_model or record.status != "ok" or record.metrics.get("adr") is None:
            continue
        try:
            secured = _secured(record, loaded, registry)
        except _NoDifficulty as error:
            left_out[record.defense.label] = str(error)
            continue
        base = record.base if "base" in record.attack.needs else None
        attack = digest(record.attack.name, record.attack.version, record.attack.params, base)
        studies[record.group, attack][secured].append(record)
    found = [_correlation(sets, dd) for sets in studies.values()]
    return sorted(found, key=lambda each: (each.group, each.attack)), left_out


def _secured(record: Record, loaded: LoadedVictim, registry: Registry) -> frozenset[str]:
    """Return the weights that a record's defense secures. A record names only layers, so it is deployed again."""
    if "latency_ratio" in record.price:
        raise _NoDifficulty("it serves another function than the victim's")
    try:
        defense = registry.defenses.create(registry.defenses.get(record.defense.name), record.defense.params)
    except InputError as error:
        raise _NoDifficulty("it isn't installed with these parameters; name its file with --plugin") from error
    _, served = loaded.deploy(defense, record.seed)
    if any(mask is not None for mask in served.secured.values()) or served.releases:
        raise _NoDifficulty("it secures part of a matrix or releases further tensors, and DD redraws whole weights")
    then = (record.defense.secured_layers, record.price["secured_parameters"])
    if (served.secured_layers, served.secured_parameters) != then:
        raise _NoDifficulty("it secures other weights with these settings than in its record; give the run's --profile")
    return frozenset(served.secured)


def _correlation(sets: dict[frozenset[str], list[Record]], dd: Callable[[Collection[str]], float]) -> Correlation:
    from scipy.stats import pearsonr, spearmanr

    first = next(iter(sets.values()))[0]
    found = Correlation(group=first.group, profile=first.profile, attack=first.attack.label, n=len(sets))
    if len(sets) < MIN_POINTS:
        found.reason = f"too few: it takes records on {MIN_POINTS} different sets of secured weights"
        return found
    found.points = sorted((_point(dd(weights), records) for weights, records in sets.items()), key=lambda p: p.dd)
    x, y = [point.dd for point in found.points], [point.adr for point in found.points]
    if len(set(x)) == 1 or len(set(y)) == 1:
        found.reason = "every point has the same DD, or the same ADR"
        return found
    found.pearson, found.pearson_p = map(float, pearsonr(x, y))
    found.spearman, found.spearman_p = map(float, spearmanr(x, y))
    return found


def _point(dd: float, records: Sequence[Record]) -> Point:
    return Point(
        defenses=list(dict.fromkeys(record.defense.label for record in records)),
        records=[record.id for record in records],
        dd=dd,
        adr=fmean(adr for record in records if (adr := record.metrics["adr"]) is not None),
    )
