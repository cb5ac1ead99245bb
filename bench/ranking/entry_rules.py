"""Checks that a leaderboard entry has all the required cells, and that they are labelled correctly."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bench.api.registry import P, PluginRegistry, Registry
from bench.common.errors import InputError
from bench.common.files import builtin_configs
from bench.ranking.entries import Header
from bench.ranking.old_formats import as_submitted, upgraded_alone
from bench.ranking.standard import required
from bench.records.grouping import grouped
from bench.records.schema import PluginUse, Record
from bench.records.tracks import BROKEN, figure_of, track_of
from bench.runner.settings import profile_defaults
from bench.runner.specs import format_spec, label


def rule_violations(header: Header, records: Sequence[Record], registry: Registry) -> Iterator[str]:
    """Describe each mislabelled plugin, failed cell and missing cell of an entry."""
    for record in map(upgraded_alone, records):
        wrong = [*_mislabelled(record, record.defense, registry.defenses)]
        wrong += _mislabelled(record, record.attack, registry.attacks)
        if record.status == "failed":
            wrong.append("its cell failed")
        yield from (f"record {record.id}: {problem}" for problem in wrong)
    yield from _missing_cells(header, records)


def _mislabelled(record: Record, use: PluginUse, plugins_of_kind: PluginRegistry[P]) -> Iterator[str]:
    """Describe how a plugin's label differs from what ran, so that no weakened attack passes as a standard one.

    Parameters are checked only for installed plugins, since the defaults of others are unknown.
    """
    if use.label.partition(":")[0] != use.name:
        yield f"{use.name} is labelled {use.label}"
    elif use.name in plugins_of_kind.names and record.profile in builtin_configs("profiles"):
        kind = plugins_of_kind.get(use.name)
        if use.version > kind.version:
            yield f"it ran version {use.version} of {use.name}, and version {kind.version} is installed"
        elif use.version == kind.version:
            try:
                actual = label(plugins_of_kind.create(kind, use.params), profile_defaults(record.profile))
            except InputError as error:
                actual = f"{format_spec(use.name, use.params)} ({error})"
            if actual != use.label:
                yield f"{use.label} was run as {actual}"


def _missing_cells(header: Header, records: Sequence[Record]) -> Iterator[str]:
    """Describe the cells that an entry lacks, and records that don't belong in it.

    A defense needs a break, or else every attack that was standard in the entry's format. An attack needs every
    standard defense.
    """
    if strays := {getattr(record, header.kind).name for record in records} - {header.name}:
        yield f"it is an entry for {header.name}, and holds records of {min(strays)}"
    if not records:
        yield "it holds no records"
    for row in grouped(records, lambda r: (getattr(r, header.kind).label, r.group, r.seed)).values():
        track = track_of(next(iter(as_submitted(row, header.format)), row[0]))
        if header.kind == "attack":
            missing = set(track.defenses) - {record.defense.label for record in row}
        elif any((figure_of(record) or 0) >= BROKEN for record in row):
            missing = set()
        else:
            missing = set(required(track, row, header.format)) - {record.attack.label for record in row}
        if missing:
            yield f"it lacks {', '.join(sorted(missing))}"
