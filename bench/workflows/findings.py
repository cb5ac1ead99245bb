"""Gives verdicts for a run's defenses, from all stored and published records on the same victims."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

from bench.ranking.board import Leaderboard, Result
from bench.ranking.build import build_leaderboard, one_per_cell
from bench.ranking.collect import published_records
from bench.ranking.known_runs import is_similar
from bench.ranking.old_formats import upgraded
from bench.ranking.results import breaks_within
from bench.ranking.tables import tables
from bench.ranking.threat import Threat, ThreatSpec, parse_threat
from bench.records.conditions import subject_of, victim_of
from bench.records.grouping import identity_of
from bench.records.local_commands import with_local_commands
from bench.records.schema import COPY, DefenseUse, Record
from bench.records.store import Store


def findings(records: Sequence[Record], out: str | Path = "results", *, threat: ThreatSpec = ()) -> Leaderboard:
    """Give the verdicts that `bench run` prints for these records, as a leaderboard of their defenses.

    Everything that the results folder `out` holds on the same victims counts, and so do the published records.
    The rows are those of the records' defenses and tasks, under any budget.
    """
    stored = stored_on({record.provenance.model_digest for record in records}, out)
    return judge_with(records, stored, out, parse_threat(threat))


def stored_on(model_digests: Collection[str], out: str | Path) -> list[Record]:
    """Return the records of the results folder `out` on these models."""
    return upgraded([record for record in Store(out).records() if record.provenance.model_digest in model_digests])


def judge_with(records: Sequence[Record], stored: Sequence[Record], out: str | Path, threat: Threat) -> Leaderboard:
    """Give the `findings` for these records, from the `stored` ones that were read from `out`."""
    everything = with_local_commands(one_per_cell(upgraded([*records, *stored])), out)

    def row_key(record: Record) -> object:
        return victim_of(record), identity_of(record.defense), subject_of(record)

    keys = set(map(row_key, records))
    shown = {record.id for record in records} | {
        r.id for r in everything if row_key(r) in keys and r.attack.game == COPY
    }
    return build_leaderboard(everything, shown, threat)


def known_breaks(model_digest: str, defense: DefenseUse, profile: str, out: str | Path, threat: Threat) -> list[Result]:
    """Return the stored and published runs that break this defense or a similar one on this model, on either track."""
    records = [*stored_on({model_digest}, out), *published_records(model_digest)]
    own = [record for record in records if is_similar(record, defense, profile)]
    return breaks_within((r for board in tables(one_per_cell(own)) for row in board.rows for r in row.results), threat)
