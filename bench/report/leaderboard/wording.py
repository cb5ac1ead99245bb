"""The sentences and labels with which every output format describes a leaderboard."""

from decimal import Decimal

from bench.api.budget import Budget
from bench.metrics.comparison import UPPER_REFERENCE
from bench.ranking.board import AttackersCost, Board, Column, CostPoint, Doubt, GameTable, OverviewCell, Result, Row
from bench.ranking.notes import EASY_TASKS, has_easy_tasks
from bench.ranking.results import is_break
from bench.ranking.threat import H100_FLOPS, SECONDS, Threat
from bench.records.schema import CUSTOMIZE
from bench.records.tracks import KL_CLOSED, TRACKS
from bench.report import formats

THREAT_MODEL = (
    "The customer knows the architecture, reads every weight that is not secured, and runs the model at will, seeing "
    "its outputs and whatever enters and leaves the secured part. Attacks on the trusted hardware are out of scope."
)
READING = (
    "Recovered is the share of the victim's score above chance that a copy has. Where the victim was tuned from a "
    "public base, tuning recovered is the share of its lead over the better of that base and chance. Each has its 95% "
    "interval. A defense is judged by its strongest attack, and lower is better. It is broken if a finished run within "
    "the threat recovers half or more, and its figure is then a lower bound. It is held if the attacks were given the "
    "whole threat and none came near a half, which never means secure. Otherwise it is open: it is not broken so far, "
    "and that is no reason to ship it. Ranks compare defenses within one table's budget. They allow for the items, "
    "and for the luck of training where an attack has several seeds."
)
OVERVIEW = (
    "A broken defense is shown with the share that its strongest attack copies. One that is not broken is shown with "
    "the query tokens that were spent on it, and may fall to more. On the track base, the customer has the public "
    "model that was tuned, and only the tuning counts. An empty cell has not been run."
)
ARITHMETIC = (
    "H100 arithmetic is FLOPs divided by 40% of that card's 16-bit peak. It is not a measured time, and a real run "
    "can take far longer."
)
GAMES = (
    "Hiding weights does not hide what a model's answers give away. Membership inference (mia) tells whether a text "
    "was in the training data, attribute inference (aia) guesses facts about a text's author, and prompt injection "
    "overrides the system prompt. These attacks query the served model as a black box, so defenses that serve the same "
    "function share one run. Lower is better, but a model too weak to beat the baseline is no win for its defense. A "
    "customisation's gain is what fine-tuning the public weights adds; higher is better."
)


_FIGURES = {"auc": "the area under the ROC curve (auc), which is 50% for guessing,"}


def setting(board: Board) -> str:
    """Describe a board's model, track, profile, items and budget in one line."""
    items = f", on {sum(board.items.values()):,} items" if board.items else ""
    model = f"{board.model}, tuned from {board.base}" if board.base else board.model
    return f"{model}, track {board.track}, profile {board.profile}, {board.dtype}{items}, within {budget(board.budget)}"


def budget(caps: Budget) -> str:
    return formats.budget(caps) + (f" ({_seconds(caps.flops / H100_FLOPS)} of H100 arithmetic)" if caps.flops else "")


def column(victim: Column) -> str:
    return f"{victim.model.rpartition('/')[2]}, {victim.track}"


def threat(assumed: Threat) -> str:
    """Describe a threat, as in "1 h of one H100's arithmetic and 500,000 query tokens"."""
    units = [unit for unit, seconds in SECONDS.items() if assumed.h100_seconds % seconds == 0]
    time = f"{assumed.h100_seconds / SECONDS[units[-1]]:,.0f} {units[-1]}" if units else f"{assumed.h100_seconds:g} s"
    queries = f" and {assumed.query_tokens:,} query tokens" if assumed.query_tokens else ""
    return f"{time} of one H100's arithmetic{queries}"


def assumed_threat(assumed: Threat) -> str:
    return f"Verdicts assume a customer who can spend {threat(assumed)}."


def how_far_tested(found: AttackersCost | None) -> str:
    """Describe how far a defense with the verdict `open` was tested, as in "not broken up to 55k tokens".

    Reports show this instead of "open", which beside a low figure would look like a pass.
    """
    if not found:
        return "not tested"
    if found.breaks:
        return "broken with more than the threat"
    if not found.query_tokens:
        return "not broken, with no query tried"
    return f"not broken up to {_count(found.query_tokens)} tokens"


def status(row: Row) -> str:
    """Describe a row's verdict in a few words."""
    if row.verdict == "open":
        return how_far_tested(row.cost)
    return "broken in another table" if row.broken_elsewhere else row.verdict


def overview_cell(cell: OverviewCell | None) -> str:
    """Return the text of an overview cell, as in "broken, 93% by sem"."""
    if cell and cell.verdict == "open":
        return how_far_tested(cell.cost)
    return f"{cell.verdict}, {cell.figure:z.0%} by {cell.attack}" if cell else ""


def measured(found: AttackersCost) -> str:
    return f"{_seconds(found.seconds)} on {found.hardware}"


def finding(cell: OverviewCell, victim: Column) -> str:
    """Describe the verdict on a defense for one victim in a few sentences, for the defense's card on the page."""
    opening = how_far_tested(cell.cost) if cell.verdict == "open" else cell.verdict
    sentences = [f"{opening[0].upper()}{opening[1:]}."]
    if worst := cell.row.worst_case:
        sentences.append(f"{worst.attack} recovers {figure(worst)} of {TRACKS[victim.track].copied}.")
        sentences += [EASY_TASKS] * has_easy_tasks(worst.records)
    if cell.cost and cell.cost.breaks:
        tokens, flops, arithmetic, money, took = cost(cell.cost)
        spent = f"{tokens} query tokens and {flops} FLOPs, which is {arithmetic} of H100 arithmetic and {money}"
        sentences.append(f"The cheapest known break, by {cell.cost.attack}, spent {spent}. It took {took}.")
    return " ".join([*sentences, *(f"In doubt: {each.missing}." for each in cell.doubts)])


def doubt(defense: str, found: Doubt) -> str:
    """Describe why a verdict is `open`, with the command on a line of its own so that it can be copied."""
    command = f"\n    {formats.one_line(found.command)}" if found.command else ""
    return formats.one_line(f"{defense} is open: {found.missing}.") + command


def game_finding(table: GameTable) -> str:
    """Summarise a game's main metric in one sentence. Defenses differ only if their intervals don't overlap."""
    name = "gain" if table.game == CUSTOMIZE else next(iter(table.columns), "")
    rows = [row for row in table.rows if row.metrics.get(name) is not None]
    if not rows:
        return "No cell has a figure."
    plain = next((row for row in rows if row.defense == UPPER_REFERENCE), rows[0])
    show = formats.percent if rows[0].records[0].attack.columns else formats.number
    opening = f"Under {plain.defense}, {_FIGURES.get(name, name)} is {show(plain.metrics[name])}"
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
    """Return the sentences that open a board: its verdicts, and its floor."""
    return [*verdicts(board), *floor(board)]


def verdicts(board: Board, figures: bool = True) -> list[str]:
    caveat = [f"Only {', '.join(board.only)} counted, so this is not each defense's worst case."] if board.only else []
    rows = [row for row in board.rows if not row.reference] or board.rows
    found = {
        opening: [_briefly(row) if figures else row.defense for row in rows if row.verdict == key]
        for key, opening in {"broken": "Broken", "open": "Open", "held": f"Held against {threat(board.threat)}"}.items()
    }
    return [*caveat, " ".join(f"{opening}: {', '.join(names)}." for opening, names in found.items() if names)]


def _briefly(row: Row) -> str:
    if row.verdict == "open" or not (worst := row.worst_case):
        return f"{row.defense} ({how_far_tested(row.cost)})"
    remark = ", in another table" * row.broken_elsewhere + ", no worse than securing everything" * row.at_floor
    return f"{row.defense} ({worst.figure:z.0%} by {worst.attack}{remark})"


def shown_result(row: Row) -> Result | None:
    """Return the result to show beside a verdict: the one that it rests on, or the strongest if it is `open`."""
    return row.strongest if row.verdict == "open" else row.worst_case


def floor(board: Board) -> list[str]:
    """Return a sentence on what is recovered with every weight secured, or nothing if that was not run."""
    if not (best := board.floor):
        return []
    text = f"The floor is {figure(best)}, which {best.attack} recovers with every weight secured."
    return [f"{text} The answers alone give the model away." if is_break(best) else text]


def verdict(row: Row) -> str:
    return f"{row.verdict}, no worse than securing everything" if row.at_floor else status(row)


def rank(row: Row) -> str:
    return f"{row.rank}{'=' * row.tied}" if row.rank else "-"


def name(row: Row) -> str:
    return f"{row.defense} (reference)" if row.reference else row.defense


def figure(result: Result) -> str:
    return formats.with_interval(result.figure, result.figure_interval) + _mark(result)


def outcome(result: Result) -> str:
    """Format a result for a table cell: its share recovered, "failed" or "n/a"."""
    status = {"failed": "failed", "not_applicable": "n/a"}.get(result.status)
    return status or formats.percent(result.figure) + _mark(result)


def _mark(result: Result) -> str:
    return f" ({KL_CLOSED})" if result.measure == KL_CLOSED and result.figure is not None else ""


def seeds(result: Result) -> str:
    spread = " to ".join(f"{end:z.0%}" for end in result.seed_range or ())
    return f"{len(result.seeds)}: {spread}" if spread else str(len(result.seeds))


def cost_point(point: CostPoint) -> str:
    return (
        f"{point.query_tokens:,.0f} tokens, {point.flops:.2g} FLOPs" if point.flops or point.query_tokens else "nothing"
    )


def cost(found: AttackersCost) -> list[str]:
    """Format an attacker's cost as five cells: query tokens, FLOPs, H100 arithmetic, dollars and measured time."""
    dollars = f"${found.dollars:,.2f}" if found.dollars >= 0.1 else f"${_two_digits(found.dollars)}"
    return [f"{found.query_tokens:,.0f}", f"{found.flops:.2g}", _seconds(found.h100_seconds), dollars, measured(found)]


def _count(tokens: float) -> str:
    """Format a token count as "55k" or "1.2M", rounded down so that it claims no more than was spent."""
    step = 10 ** max(len(str(round(tokens))) - 2, 0)
    rounded = round(tokens) // step * step
    size, unit = next(pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "k"), (1, "")) if max(rounded, 1) >= pair[0])
    return f"{rounded / size:g}{unit}"


def _seconds(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 10 else f"{_two_digits(seconds)} s"


def _two_digits(value: float) -> str:
    """Format a number with two significant digits and no exponent."""
    return f"{Decimal(f'{value:.2g}'):f}"
