"""Helpers that group records, name the groups, and average their figures."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import TypeVar

from bench.common.hashing import digest
from bench.records.schema import PluginUse, Record

K = TypeVar("K", bound=Hashable)
Identity = tuple[str, int, str]


def grouped(records: Iterable[Record], key: Callable[[Record], K]) -> dict[K, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return groups


def identity_of(plugin: PluginUse) -> Identity:
    """Return a key that tells plugins apart: the label, the version, and a hash of the name and parameters."""
    return plugin.label, plugin.version, digest(plugin.name, plugin.params)


def names_of(identities: Iterable[Identity]) -> dict[Identity, str]:
    """Map each plugin's identity to its label, adding the version or a hash where several share a label."""
    distinct = sorted(set(identities))
    labels, versions, names = Counter(key[0] for key in distinct), Counter(key[:2] for key in distinct), {}
    for label, version, params in distinct:
        detail = f"v{version}" if versions[label, version] == 1 else f"v{version}, {params[:6]}"
        names[label, version, params] = f"{label} ({detail})" if labels[label] > 1 else label
    return names


def mean(values: Sequence[float | None]) -> float | None:
    """Return the mean, or None if there are no values or any of them is None."""
    present = [value for value in values if value is not None]
    return fmean(present) if present and len(present) == len(values) else None


def means(tables: Sequence[Mapping[str, float | None]]) -> dict[str, float | None]:
    """Return the `mean` over all the mappings for each key of the first."""
    return {name: mean([table.get(name) for table in tables]) for name in (tables[0] if tables else ())}
