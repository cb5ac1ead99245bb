"""What `bench recommend` found: in the terminal, and as one page to hand on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.console import Console

from bench.ranking.choose import Candidate
from bench.records.tracks import TRACKS
from bench.report import formats
from bench.report.formats import one_line, percent, with_interval
from bench.report.leaderboard import wording
from bench.report.leaderboard.documents import print_sheet
from bench.report.leaderboard.page import template
from bench.report.leaderboard.sheets import Sheet, load_of

if TYPE_CHECKING:
    from bench.workflows.recommend.recommend import Recommendation


def answer(found: Recommendation) -> str:
    """In one sentence."""
    copied, within = TRACKS[found.track].copied, formats.budget(found.budget)
    if chosen := found.chosen:
        result = f"the strongest attack copied {percent(chosen.figure)} of {copied} within {within}"
        if chosen.verdict == "held":
            return f"Use {_sized(chosen)}, which held: {result}."
        doubts = "; ".join(doubt.missing for doubt in chosen.doubts)
        return f"The best that fits is {_sized(chosen)}, but it is only open, not held ({doubts}): {result}."
    if not any(candidate.figure is not None for candidate in [*found.candidates, *filter(None, [found.floor])]):
        return "No defense can be judged, because no attack has a figure on this model and these items."
    nothing = f"Nothing that fits {found.enclave_megabytes:g} MB protects this model"
    if least := found.least:
        return f"{nothing}; the least that these attacks didn't break is {_sized(least)}, which is {least.verdict}."
    if (floor := found.floor) and floor.verdict == "broken":
        return f"{nothing}, and no enclave would: its answers alone give away {percent(floor.figure)} of {copied}."
    return f"{nothing}."


def _sized(candidate: Candidate) -> str:
    return f"{candidate.defense} ({formats.number(candidate.secured_megabytes)} MB)"


def candidates(found: Recommendation) -> Sheet:
    rows = [
        [
            candidate.defense,
            candidate.verdict,
            candidate.attack or "-",
            wording.attack_cost(candidate.cost),
            with_interval(candidate.figure, candidate.interval),
            percent(candidate.utility),
            f"{candidate.secured_megabytes:,.2f}",
            load_of(candidate.price)["enclave FLOPs"],
        ]
        for candidate in found.candidates
    ]
    figure = TRACKS[found.track].figure.replace("_", " ")
    headers = ["defense", "verdict", "strongest attack", "attacker's time on one H100", figure, "utility", "enclave MB"]
    return Sheet(f"What fits {found.enclave_megabytes:g} MB", [*headers, "enclave FLOPs"], rows, left=4)


def print_recommendation(found: Recommendation, out: Console) -> None:
    out.print(f"\n{one_line(answer(found))}\n", soft_wrap=True)
    print_sheet(candidates(found), out)
    for candidate in found.candidates:
        for doubt in candidate.doubts:
            out.print(wording.doubt(candidate.defense, doubt), soft_wrap=True)
    out.print(*found.notes, sep="\n")
    if found.export:
        out.print(f"\nTo ship it:\n    {one_line(found.export)}", soft_wrap=True)


def as_html(found: Recommendation) -> str:
    return template("recommendation.html").render(found=found, answer=answer(found), sheet=candidates(found))
