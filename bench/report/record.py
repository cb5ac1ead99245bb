"""Prints one record in full, or a list of records, for `bench show`."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table

from bench.common.files import format_bytes
from bench.metrics.warnings import MEANINGS
from bench.ranking.notes import caveats
from bench.records.built_in import built_in
from bench.records.schema import Milestone, Record
from bench.records.tracks import TUNING_RECOVERED, figure_of, track_of
from bench.report import formats
from bench.report.formats import number, percent, with_interval
from bench.runner.specs import format_spec

MILESTONE_HEADERS = ("query tokens", "FLOPs", "items", "recovered", "ADR", "agreement", "KL")
_SHARES = {
    "adr",
    "delta_adr",
    "recovered",
    "tuning_recovered",
    "agreement",
    "base_agreement",
    "utility",
    "tuning_utility",
    "secured_flops_share",
    "precompute_flops_share",
    "base_kl_closed",
}


def print_record(record: Record, out: Console) -> None:
    summary = formats.table("", "", left=2)
    summary.show_header = False
    for row in (facts(record) | {f"warning: {code}": MEANINGS.get(code, "") for code in record.warnings}).items():
        summary.add_row(*row)
    out.print(summary)
    if record.scores:
        headers, *rows = score_rows(record)
        scores = formats.table(*headers)
        for values in rows:
            scores.add_row(*values)
        out.print(scores)
    if record.milestones:
        out.print(milestone_table(record))
    for caveat in caveats([record]):
        out.print(caveat)
    if older := older_versions(record):
        out.print(older)
    out.print(record.provenance.command, soft_wrap=True)


def facts(record: Record) -> dict[str, str]:
    """Return a record's settings, cost, metrics and defense costs as formatted text, by label."""
    defense, cost = record.defense, record.cost
    found = {
        "id": record.id,
        "status": f"{record.status}: {record.reason}" if record.reason else record.status,
        "model": f"{record.model} ({record.dtype}), profile {record.profile}, seed {record.seed}",
        "defense": format_spec(defense.name, defense.params),
        "secured": f"{percent(defense.secured_fraction)} of the parameters; layers {defense.secured_layers}",
        "attack": format_spec(record.attack.name, record.attack.params),
        "budget": formats.budget(record.budget),
        "spent": f"{cost.query_tokens:,} tokens, {cost.flops:.3g} FLOPs, {cost.steps} steps",
        "measured time": f"{cost.seconds:.0f} s on {record.provenance.hardware}",
    }
    if cost.peak_memory:
        found["peak memory"] = format_bytes(cost.peak_memory)
    if record.base:
        found["base"] = record.base
    if record.tuning:
        rows, basis = ", ".join(record.tuning.rows), record.tuning.basis
        found["tuning_recovered rests on"] = f"the scores of {rows}" if rows else f"the KL on held-out text: {basis}"
    for mix in record.queries:
        lacks = f"; short of {', '.join(mix.missing)}" if mix.missing else ""
        found[f"queries {mix.name}"] = f"{mix.overlap_removed} removed as evaluation items{lacks}"
    for name, value in record.metrics.items():
        share = name in _SHARES or name in record.attack.columns
        found[name] = with_interval(value, record.intervals.get(name)) if share else number(value)
    found |= {f"ADR, {domain}": percent(ratio) for domain, ratio in record.domains.items()}
    found |= {f"price: {name}": (percent if name in _SHARES else number)(value) for name, value in record.price.items()}
    return found


def older_versions(record: Record) -> str:
    """Return a warning if the record used an older version of a built-in plugin, and otherwise an empty string."""
    uses = ((record.defense, built_in("defenses")), (record.attack, built_in("attacks")))
    older = [
        f"version {use.version} of {use.name} (now {known[use.name]['version']})"
        for use, known in uses
        if use.name in known and use.version < known[use.name]["version"]
    ]
    return f"This figure is from {' and '.join(older)}, so the command may give another." if older else ""


def score_rows(record: Record) -> list[list[str]]:
    """Return a table of the record's scores by task, as rows of text. The first row holds the headers."""
    base = ["base"] * bool(record.tuning)
    rows = [["task", "items", "chance", "victim", *base, "served", "replica", "ratio", "in recovered"]]
    for task, score in record.scores.items():
        show = percent if score.accuracy else number
        values = [
            percent(score.chance),
            *map(show, [score.victim, *[score.base] * len(base), score.deployed, score.replica]),
        ]
        counts = "yes" if score.above_chance else "no"
        rows.append([task, f"{score.n:,} of {score.total:,}", *values, percent(score.ratio), counts])
    return rows


def milestone_table(record: Record) -> Table:
    table = formats.table("on the way", *MILESTONE_HEADERS)
    for point in record.milestones:
        table.add_row(point.label, *milestone_figures(point))
    return table


def milestone_figures(point: Milestone) -> list[str]:
    """Format a milestone's values for the columns `MILESTONE_HEADERS`."""
    return [
        f"{point.query_tokens:,}",
        f"{point.flops:.3g}",
        f"{point.n:,}",
        f"{percent(point.metrics[TUNING_RECOVERED])} of the tuning"
        if TUNING_RECOVERED in point.metrics
        else with_interval(point.metrics.get("recovered"), point.interval),
        percent(point.metrics.get("adr")),
        percent(point.metrics.get("agreement")),
        number(point.metrics.get("kl")),
    ]


def record_list(records: Sequence[Record]) -> Table:
    headers = ("id", "model", "profile", "track", "defense", "attack", "status", "seed", "recovered")
    table = formats.table(*headers, left=7)
    for record in sorted(records, key=lambda record: record.provenance.created):
        names = [record.id, record.model, record.profile, track_of(record).name, record.defense.label]
        table.add_row(*names, record.attack.label, record.status, str(record.seed), percent(figure_of(record)))
    return table
