"""Presents the result of `bench recommend`, in the terminal and as an HTML page."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.console import Console

from bench.ranking.choose import Candidate
from bench.records.tracks import TRACKS
from bench.report import formats
from bench.report.formats import one_line, percent, with_interval
from bench.report.leaderboard import wording
from bench.report.leaderboard.documents import print_table
from bench.report.leaderboard.page import template
from bench.report.leaderboard.text_tables import TextTable, attackers_costs_of, enclave_load, tuned_skill

if TYPE_CHECKING:
    from bench.workflows.recommend.recommend import Recommendation


def answer(found: Recommendation) -> str:
    """Return the recommendation in a sentence or two. Only a defense that held is recommended."""
    copied, threat = TRACKS[found.track].copied, wording.threat(found.threat)
    if chosen := found.named(found.choice):
        result = f"the strongest attack copied {percent(chosen.figure)} of {copied}"
        return f"Use {_sized(chosen)}, which held against {threat}: {result}."
    fitting = f"that fits {found.enclave_megabytes:g} MB"
    if best := found.named(found.best_so_far):
        return (
            f"No defense {fitting} has held against {threat}, so ship none yet. The best so far is {_untested(best)}."
        )
    if not any(candidate.figure is not None for candidate in [*found.candidates, *filter(None, [found.floor])]):
        return "No defense can be judged, because no attack has a figure on this model and these items."
    nothing = f"Nothing {fitting} protects this model"
    if (least := found.least) and least.verdict == "held":
        return f"{nothing}. The smallest larger defense that held against {threat} is {_sized(least)}."
    if least:
        return f"{nothing}, and no larger defense has held. The smallest with no known break is {_untested(least)}."
    if (floor := found.floor) and floor.verdict == "broken":
        return f"{nothing}, and no enclave would: its answers alone give away {percent(floor.figure)} of {copied}."
    return f"{nothing}."


def _sized(candidate: Candidate) -> str:
    return f"{candidate.defense} ({formats.number(candidate.secured_megabytes)} MB)"


def _untested(candidate: Candidate) -> str:
    """Describe how far a candidate with the verdict `open` was tested, and what is missing."""
    doubts = "; ".join(doubt.missing for doubt in candidate.doubts)
    return f"{_sized(candidate)}, which is {wording.how_far_tested(candidate.cost)}. What is missing: {doubts}"


def next_command(found: Recommendation) -> tuple[str, str] | None:
    """Return a heading and the command to run next: export the chosen defense, or test the best `open` one further."""
    if found.export:
        return "To ship it", found.export
    best = found.named(found.best_so_far) or found.least
    commands = [doubt.command for doubt in best.doubts if doubt.command] if best else []
    return (f"To go on testing {best.defense}", commands[0]) if best and commands else None


def tables(found: Recommendation) -> list[TextTable]:
    rows = [
        [
            candidate.defense,
            wording.how_far_tested(candidate.cost) if candidate.verdict == "open" else candidate.verdict,
            candidate.attack or "-",
            with_interval(candidate.figure, candidate.interval),
            percent(candidate.utility),
            f"{candidate.secured_megabytes:,.2f}",
            enclave_load(candidate.price)["enclave FLOPs"],
        ]
        for candidate in found.candidates
    ]
    figure = TRACKS[found.track].figure.replace("_", " ")
    headers = ["defense", "verdict", "strongest attack", figure, "utility", "enclave MB", "enclave FLOPs"]
    judged = [candidate.cell.row for candidate in found.shown if candidate.cell]
    more = (table for table in (attackers_costs_of(judged), tuned_skill(judged)) if table.rows)
    return [TextTable(f"What fits {found.enclave_megabytes:g} MB", headers, rows, left=3), *more]


def print_recommendation(found: Recommendation, out: Console) -> None:
    for table in tables(found):
        print_table(table, out)
    for candidate in found.shown:
        for doubt in candidate.doubts:
            out.print(wording.doubt(candidate.defense, doubt), soft_wrap=True)
    out.print(wording.ARITHMETIC, *map(one_line, found.notes), sep="\n")
    out.print(f"\n{one_line(answer(found))}", soft_wrap=True)
    if command := next_command(found):
        out.print(f"\n{one_line(command[0])}:\n    {one_line(command[1])}", soft_wrap=True)


def as_html(found: Recommendation) -> str:
    page = template("recommendation.html")
    return page.render(found=found, answer=answer(found), command=next_command(found), tables=tables(found))
