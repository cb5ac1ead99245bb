"""From sources of records to a leaderboard."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from bench.api.registry import Registry, normalise
from bench.common.errors import InputError, unknown
from bench.metrics.comparison import LOWER_REFERENCE, compared
from bench.ranking.board import Board, Leaderboard, Result
from bench.ranking.collect import PUBLISHED, check_source, published_records, tested_in_published
from bench.ranking.costs import GPU_PRICE
from bench.ranking.games import game_tables, with_untried
from bench.ranking.known_runs import is_similar, subject_of
from bench.ranking.migrations import regrouped
from bench.ranking.overview import overview_of
from bench.ranking.rank import ranked
from bench.ranking.results import breaks_within
from bench.ranking.tables import tables, victim_of
from bench.ranking.threat import Threat, ThreatSpec, parse_threat
from bench.ranking.verdicts import judge
from bench.records.grouping import grouped, identity_of
from bench.records.local_commands import with_local_commands
from bench.records.schema import COPY, DefenseUse, Record
from bench.records.store import Store
from bench.records.tracks import PRIVATE, figure_of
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
    everything = _distinct(regrouped(list(_read(given))))
    if not everything:
        where = ", ".join(str(source) for source in given if not isinstance(source, Record)) or "the sources"
        raise InputError(f"There are no records in {where}. Run `bench run` first, or name a folder with --from.")
    records = _only(everything, "model", as_list(models), lambda r: (r.model, r.model.rpartition("/")[2]))
    records = _only(records, "attack", as_list(attacks), lambda r: (r.attack.name, r.attack.label))
    shown = _only(records, "defense", as_list(defenses), lambda r: (r.defense.name, r.defense.label))
    # A verdict also rests on the rows that a filter leaves out: the floor, and what shows an attack to be tested.
    found = _judged(compared(records, everything), means, gpu_price, as_list(attacks))
    boards = _showing(found, {record.id for record in shown})
    overview = overview_of(boards)
    games = [with_untried(table, overview) for table in game_tables(shown)]
    return Leaderboard(threat=means, overview=overview, boards=boards, games=games)


def standings(records: Sequence[Record], out: str | Path, threat: Threat, same_tasks: bool = False) -> list[Board]:
    """The rows of these records, judged together with what the results folder holds on the same victims.

    With `same_tasks`, the stored rows that have their victim, defense and tasks are given too.
    """
    defenses = {LOWER_REFERENCE, *(record.defense.name for record in records)}
    victims = {record.provenance.model_digest for record in records}
    stored = (record for record in Store(out).records() if record.provenance.model_digest in victims)
    bearing = [record for record in stored if record.defense.name in defenses or record.attack.aims]
    everything = with_local_commands(_distinct(regrouped([*records, *bearing])), out)

    def subject(record: Record) -> object:
        return victim_of(record), identity_of(record.defense), subject_of(record)

    subjects = {subject(record) for record in records if same_tasks}
    shown = [*records, *(record for record in everything if subject(record) in subjects)]
    return _showing(_judged(everything, threat, GPU_PRICE), {record.id for record in shown})


def known_breaks(model_digest: str, defense: DefenseUse, profile: str, out: str | Path, threat: Threat) -> list[Result]:
    """The stored and published runs that break a defense or a similar one on this model, on either track."""
    stored = [record for record in Store(out).records() if record.provenance.model_digest == model_digest]
    records = [*regrouped(stored), *published_records(model_digest)]
    own = [record for record in records if is_similar(record, defense, profile)]
    return breaks_within((r for board in tables(_distinct(own)) for row in board.rows for r in row.results), threat)


def _judged(records: Sequence[Record], threat: Threat, gpu_price: float, attacks: Sequence[str] = ()) -> list[Board]:
    """The records' tables with their verdicts, for which published runs count too. `attacks` is the filter, if any."""
    ids, wanted = {record.id for record in records}, set(map(normalise, attacks))
    victims = {record.provenance.model_digest for record in records if record.attack.game == COPY}
    published = [record for victim in victims if victim for record in published_records(victim) if record.id not in ids]
    if wanted:
        published = [r for r in published if wanted & {normalise(r.attack.name), normalise(r.attack.label)}]
    boards = tables(records, attacks)
    judge(boards, tables(published), tested_in_published, threat, gpu_price)
    return boards


def _showing(boards: list[Board], ids: set[str]) -> list[Board]:
    """Those rows that hold one of these records, ranked. The fullest board comes first."""
    for board in boards:
        board.rows = ranked([row for row in board.rows if any(record.id in ids for record in row.records)])
        used = {result.attack for row in board.rows for result in row.results}
        board.attacks = [attack for attack in board.attacks if attack in used]

    def place(board: Board) -> tuple[int, int, bool, str, str]:
        return -len(board.rows), -len(board.attacks), board.track != PRIVATE.name, board.model, board.group

    return sorted((board for board in boards if board.rows), key=place)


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


def _distinct(records: Iterable[Record]) -> list[Record]:
    """Of several records of one cell, a result wins, and then the one that recovers most: the safe side."""
    copies = grouped(records, lambda record: (record.id, str(victim_of(record))))

    def weight(record: Record) -> tuple[bool, bool, bool, float, str]:
        status = record.status
        return (
            status == "ok",
            status != "failed",
            bool(record.tuning),
            figure_of(record) or 0,
            record.provenance.created,
        )

    return [max(copies[id], key=weight) for id in sorted(copies)]


def _only(
    records: list[Record], kind: str, wanted: Sequence[str], names: Callable[[Record], tuple[str, str]]
) -> list[Record]:
    if not wanted:
        return records
    known = {name for record in records for name in names(record)}
    for name in wanted:
        if normalise(name) not in map(normalise, known):
            raise unknown(f"record of the {kind}", name, known)
    keys = set(map(normalise, wanted))
    return [record for record in records if keys & set(map(normalise, names(record)))]
