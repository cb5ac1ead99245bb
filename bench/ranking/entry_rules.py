"""Checks that a leaderboard entry has all the required cells, and that they are labelled correctly."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain

from bench.api.registry import P, PluginRegistry, Registry
from bench.common.errors import InputError
from bench.common.files import builtin_configs
from bench.ranking.entries import Header
from bench.ranking.old_formats import as_submitted, suite_of, upgraded_alone
from bench.ranking.standard import required
from bench.records.conditions import split_into_tables
from bench.records.grouping import grouped
from bench.records.schema import PluginUse, Record
from bench.records.suites import newest_suite
from bench.records.tracks import BROKEN, figure_of, track_of
from bench.runner.settings import profile_defaults
from bench.runner.specs import create_one, format_spec, label, split_chain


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
    names = use.name.split("+")
    if not _is_label_of(use.label, names):
        yield f"{use.name} is labelled {use.label}"
    elif plugins_of_kind.names >= set(names) and record.profile in builtin_configs("profiles"):
        installed = 1 + sum(plugins_of_kind.get(name).version - 1 for name in names)
        if use.version > installed:
            yield f"it ran version {use.version} of {use.name}, and version {installed} is installed"
        elif use.version == installed:
            try:
                plugin = create_one(plugins_of_kind, {use.name: use.params}, {})
                actual = label(plugin, profile_defaults(record.profile))
            except InputError as error:
                actual = f"{format_spec(use.name, use.params)} ({error})"
            if actual != use.label:
                yield f"{use.label} was run as {actual}"


def _is_label_of(text: str, names: Sequence[str]) -> bool:
    """Whether a label names these steps of a chain, or this one plugin."""
    steps = split_chain(text, names) if names[1:] else [text]
    return [str(step).partition(":")[0] for step in steps] == list(names)


def _missing_cells(header: Header, records: Sequence[Record]) -> Iterator[str]:
    """Describe the cells that an entry lacks, and records that don't belong in it.

    A defense needs a break, or else every attack of the suite that its records cite, at any budget. An attack needs
    every standard defense.
    """
    if strays := {getattr(record, header.kind).name for record in records} - {header.name}:
        yield f"it is an entry for {header.name}, and holds records of {min(strays)}"
    if not records:
        yield "it holds no records"
    suite = newest_suite(map(suite_of, records))
    tables = split_into_tables(records) if header.kind == "defense" else grouped(records, lambda r: r.group).values()
    rows = (grouped(table, lambda r: (getattr(r, header.kind).label, r.seed)).values() for table in tables)
    for row in chain.from_iterable(rows):
        track = track_of(next(iter(as_submitted(row, header.format)), row[0]))
        if header.kind == "attack":
            missing = set(track.defenses) - {record.defense.label for record in row}
        elif any((figure_of(record) or 0) >= BROKEN for record in row):
            missing = set()
        else:
            missing = set(required(track, row, suite)) - {record.attack.label for record in row}
        if missing:
            yield f"it lacks {', '.join(sorted(missing))}"
