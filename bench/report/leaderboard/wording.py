"""What every format says about a board."""

from decimal import Decimal

from bench.api.budget import Budget
from bench.metrics.comparison import UPPER_REFERENCE
from bench.ranking.board import AttackersCost, Board, Column, Doubt, Entry, GameTable, Result, Row, Spend
from bench.ranking.costs import H100_FLOPS
from bench.ranking.results import is_break
from bench.ranking.tables import EASY_TASKS, has_easy_tasks
from bench.records.schema import CUSTOMIZE
from bench.records.tracks import KL_CLOSED, TRACKS
from bench.report import formats

THREAT_MODEL = (
    "The customer knows the architecture, reads every weight that is not secured, and runs the model at will, seeing "
    "its outputs and whatever enters and leaves the secured part. Attacks on the trusted hardware are out of scope."
)
READING = (
    "Recovered is the share of the victim's score above chance that a copy has. Where the victim was tuned from a "
    "public base, tuning recovered is the share of its lead over that base. Each has its 95% interval. A defense is "
    "judged by its strongest attack, and lower is better. It is broken if half or more is recovered, and its figure "
    "is then a lower bound. It is open while an attack or a measurement is missing. Held means not broken within this "
    "budget, never secure. Ranks allow for the items, and for the luck of training where an attack has several seeds."
)
OVERVIEW = (
    "Each cell has the verdict, the share that the strongest attack copies, and the cheapest known break with its time "
    "on one H100. On the track base, the customer has the public model that was tuned, and only the tuning counts. A "
    "break under any budget counts. An empty cell has not been run."
)
GAMES = (
    "The privacy attacks query the served model as a black box, so defenses that serve the same function share one "
    "run. Lower is better, but a model too weak to beat the baseline is no win for its defense. A customisation's "
    "gain is what fine-tuning the open weights adds; higher is better."
)


def setting(board: Board) -> str:
    items = f", on {sum(board.items.values()):,} items" if board.items else ""
    model = f"{board.model}, tuned from {board.base}" if board.base else board.model
    return f"{model}, track {board.track}, profile {board.profile}, {board.dtype}{items}, within {budget(board.budget)}"


def budget(caps: Budget) -> str:
    return formats.budget(caps) + (f" ({_seconds(caps.flops / H100_FLOPS)} of one H100)" if caps.flops else "")


def column(victim: Column) -> str:
    return f"{victim.model.rpartition('/')[2]}, {victim.track}"


def share(entry: Entry) -> str:
    return "-" if entry.figure is None else f"{entry.figure:z.0%}"


def attack_cost(found: AttackersCost | None) -> str:
    if not found:
        return "-"
    if not found.flops:
        return f"cheapest: {found.attack}, free" if found.breaks else "no break"
    spent = _seconds(found.h100_seconds) if found.h100_seconds >= 0.001 else "under 0.001 s"
    return f"cheapest: {found.attack}, {spent}" if found.breaks else f"no break in {spent}"


def glance(entry: Entry | None) -> str:
    return f"{entry.verdict} {share(entry)} ({attack_cost(entry.cost)})" if entry else ""


def finding(entry: Entry, victim: Column) -> str:
    sentences = [
        f"Held within {budget(entry.budget)}." if entry.verdict == "held" else f"{entry.verdict.capitalize()}."
    ]
    if best := entry.row.strongest:
        sentences.append(f"{best.attack} recovers {figure(best)} of {TRACKS[victim.track].copied}.")
    if entry.cost and entry.cost.breaks:
        tokens, flops, seconds, money = cost(entry.cost)
        spent = f"{tokens} query tokens and {flops} FLOPs, or {seconds} of one H100 and {money}"
        sentences.append(f"The cheapest known break, by {entry.cost.attack}, takes {spent}.")
    sentences += [EASY_TASKS] * has_easy_tasks(entry.row.records)
    return " ".join([*sentences, *(f"In doubt: {each.missing}." for each in entry.doubts)])


def doubt(defense: str, found: Doubt) -> str:
    """As lines, since a command that a table had wrapped couldn't be copied."""
    command = f"\n    {formats.one_line(found.command)}" if found.command else ""
    return formats.one_line(f"{defense} is open: {found.missing}.") + command


def game_finding(table: GameTable) -> str:
    """In one sentence, by the first column. Only intervals that don't overlap count as a difference."""
    name = "gain" if table.game == CUSTOMIZE else next(iter(table.columns), "")
    rows = [row for row in table.rows if row.metrics.get(name) is not None]
    if not rows:
        return "No cell has a figure."
    plain = next((row for row in rows if row.defense == UPPER_REFERENCE), rows[0])
    show = formats.percent if rows[0].records[0].attack.columns else formats.number
    opening = f"Under {plain.defense}, {name} is {show(plain.metrics[name])}"
    if {"no_better_than_baseline", "no_better_than_guessing"} & set(plain.warnings):
        return f"{opening}, which is no better than guessing, so this table shows nothing about the defenses."
    if not rows[1:] or not all(name in row.intervals for row in rows):
        return f"{opening}."
    low, high = plain.intervals[name]
    apart = [row for row in rows if row.intervals[name][1] < low or row.intervals[name][0] > high]
    changes = ", and ".join(f"{row.defense} makes it {show(row.metrics[name])}" for row in apart)
    return f"{opening}, but {changes}." if apart else f"{opening}, and no defense that was tried clearly changes that."


def figure_name(board: Board) -> str:
    return TRACKS[board.track].figure.replace("_", " ")


def answer(board: Board) -> list[str]:
    """The verdicts, and the floor beside them."""
    return [*verdicts(board), *floor(board)]


def verdicts(board: Board, figures: bool = True) -> list[str]:
    caveat = [f"Only {', '.join(board.only)} counted, so this is not each defense's worst case."] if board.only else []
    rows = [row for row in board.rows if not row.reference] or board.rows
    held = f"Held within {formats.budget(board.budget) if figures else 'this budget'}"
    found = {
        opening: [_briefly(row) if figures else row.defense for row in rows if row.verdict == key]
        for key, opening in {"broken": "Broken", "open": "Open", "held": held}.items()
    }
    return [*caveat, " ".join(f"{opening}: {', '.join(names)}." for opening, names in found.items() if names)]


def _briefly(row: Row) -> str:
    if row.strongest and (row.verdict != "broken" or is_break(row.strongest)):
        found = f"{row.strongest.figure:z.0%} by {row.strongest.attack}"
        return f"{row.defense} ({found}{', no worse than securing everything' * row.at_floor})"
    return f"{row.defense} (by {row.cost.attack}, in another table)" if row.cost and row.cost.breaks else row.defense


def floor(board: Board) -> list[str]:
    if not (best := board.floor):
        return []
    text = f"The floor is {figure(best)}, which {best.attack} recovers with every weight secured."
    return [f"{text} The answers alone give the model away." if is_break(best) else text]


def verdict(row: Row) -> str:
    return f"{row.verdict}, no worse than securing everything" if row.at_floor else row.verdict


def rank(row: Row) -> str:
    return f"{row.rank}{'=' * row.tied}" if row.rank else "-"


def name(row: Row) -> str:
    return f"{row.defense} (reference)" if row.reference else row.defense


def figure(result: Result) -> str:
    return formats.with_interval(result.figure, result.figure_interval) + _mark(result)


def outcome(result: Result) -> str:
    status = {"failed": "failed", "not_applicable": "n/a"}.get(result.status)
    return status or formats.percent(result.figure) + _mark(result)


def _mark(result: Result) -> str:
    return f" ({KL_CLOSED})" if result.measure == KL_CLOSED and result.figure is not None else ""


def seeds(result: Result) -> str:
    spread = " to ".join(f"{end:z.0%}" for end in result.seed_range or ())
    return f"{len(result.seeds)}: {spread}" if spread else str(len(result.seeds))


def spend(point: Spend) -> str:
    return (
        f"{point.query_tokens:,.0f} tokens, {point.flops:.2g} FLOPs" if point.flops or point.query_tokens else "nothing"
    )


def cost(found: AttackersCost) -> list[str]:
    """Query tokens, FLOPs, time and money."""
    dollars = f"${found.dollars:,.2f}" if found.dollars >= 0.1 else f"${_plainly(found.dollars)}"
    return [f"{found.query_tokens:,.0f}", f"{found.flops:.2g}", _seconds(found.h100_seconds), dollars]


def _seconds(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 10 else f"{_plainly(seconds)} s"


def _plainly(value: float) -> str:
    """Two significant digits, with no exponent."""
    return f"{Decimal(f'{value:.2g}'):f}"
