"""Gathering records by what they share, and naming and averaging what is gathered."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import TypeVar

from bench.common.hashing import digest
from bench.records.schema import PluginUse, Record

K = TypeVar("K", bound=Hashable)


def grouped(records: Iterable[Record], key: Callable[[Record], K]) -> dict[K, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return groups


def identity_of(plugin: PluginUse) -> tuple[str, int, str]:
    return plugin.label, plugin.version, digest(plugin.name, plugin.params)


def names_of(plugins: Sequence[PluginUse]) -> dict[tuple[str, int, str], str]:
    """Labels, told apart where versions or a profile's defaults have changed."""
    distinct = sorted(set(map(identity_of, plugins)))
    labels, versions, names = Counter(key[0] for key in distinct), Counter(key[:2] for key in distinct), {}
    for label, version, params in distinct:
        detail = f"v{version}" if versions[label, version] == 1 else f"v{version}, {params[:6]}"
        names[label, version, params] = f"{label} ({detail})" if labels[label] > 1 else label
    return names


def mean(values: Sequence[float | None]) -> float | None:
    """None unless every value is there."""
    present = [value for value in values if value is not None]
    return fmean(present) if present and len(present) == len(values) else None


def means(tables: Sequence[Mapping[str, float | None]]) -> dict[str, float | None]:
    return {name: mean([table.get(name) for table in tables]) for name in (tables[0] if tables else ())}
