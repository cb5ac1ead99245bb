"""`bench leaderboard`: reads records from the user's sources, filters them, and builds a leaderboard."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from bench.api.registry import Registry, normalise
from bench.common.errors import InputError, unknown_name
from bench.ranking.board import Leaderboard
from bench.ranking.build import build_leaderboard, one_per_cell
from bench.ranking.collect import PUBLISHED, check_source
from bench.ranking.costs import GPU_PRICE
from bench.ranking.old_formats import upgraded
from bench.ranking.threat import ThreatSpec, parse_threat
from bench.records.local_commands import with_local_commands
from bench.records.schema import Record
from bench.runner.settings import as_list

log = logging.getLogger(__name__)

RecordSource = str | Path | Record
Names = str | Sequence[str]


def leaderboard(
    sources: RecordSource | Iterable[RecordSource] = "results",
    *,
    models: Names = (),
    defenses: Names = (),
    attacks: Names = (),
    gpu_price: float = GPU_PRICE,
    threat: ThreatSpec = (),
) -> Leaderboard:
    """Rank the records of results folders, entries and `published`. A file that fails its checks is left out.

    A filter takes a name, which covers all its parameters, or a whole label such as `solid:epsilon=0.1`.
    `gpu_price` is in dollars for an hour of one H100. `threat` is what the customer can spend, as in `"10min"` or
    `["1h", "10M"]`. Published runs on the same victim count for a verdict, whatever the sources.
    """
    means = parse_threat(threat)
    if not 0 <= gpu_price < math.inf:
        raise InputError(
            f"--gpu-price can't be {gpu_price}. Give the dollars that an hour of one H100 costs, such as 3."
        )
    given = [sources] if isinstance(sources, str | Path | Record) else list(sources)
    everything = one_per_cell(upgraded(list(_read(given))))
    if not everything:
        where = ", ".join(str(source) for source in given if not isinstance(source, Record)) or "the sources"
        raise InputError(f"There are no records in {where}. Run `bench run` first, or name a folder with --from.")
    records = _only(everything, "model", as_list(models), lambda r: (r.model, r.model.rpartition("/")[2]))
    records = _only(records, "attack", as_list(attacks), lambda r: (r.attack.name, r.attack.label))
    shown = _only(records, "defense", as_list(defenses), lambda r: (r.defense.name, r.defense.label))
    return build_leaderboard(everything, {record.id for record in shown}, means, gpu_price, as_list(attacks))


def _read(sources: Iterable[RecordSource]) -> Iterator[Record]:
    registry = Registry()
    for source in sources:
        if isinstance(source, Record):
            yield source
            continue
        is_results_folder = source != PUBLISHED and (Path(source).expanduser() / "cache").is_dir()
        for checked in check_source(source, registry):
            if checked.problems:
                log.warning("%s is left out: %r. `bench verify` says more.", checked.path, checked.problems[0])
            else:
                yield from with_local_commands(checked.records, source) if is_results_folder else checked.records


def _only(
    records: list[Record], kind: str, wanted: Sequence[str], names: Callable[[Record], tuple[str, str]]
) -> list[Record]:
    """Keep the records that have one of the `wanted` names, or all if none is wanted."""
    if not wanted:
        return records
    known = {name for record in records for name in names(record)}
    for name in wanted:
        if normalise(name) not in map(normalise, known):
            raise unknown_name(f"record of the {kind}", name, known)
    keys = set(map(normalise, wanted))
    return [record for record in records if keys & set(map(normalise, names(record)))]
