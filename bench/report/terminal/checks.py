"""Prints the results of `bench check`, `submit`, `verify` and `regress`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console

from bench.report import formats
from bench.report.formats import number, one_line

if TYPE_CHECKING:
    from bench.metrics.drift import Regression
    from bench.ranking.collect import Checked
    from bench.workflows.check.findings import Finding
    from bench.workflows.submit import Submission

SHOWN_PROBLEMS = 10


def print_findings(findings: Sequence[Finding], out: Console) -> None:
    for finding in findings:
        if finding.skipped:
            out.print(one_line(f"skipped {finding.plugin} {finding.check}: {finding.skipped}"), soft_wrap=True)
        else:
            _print_verdict(f"{finding.plugin} {finding.check}", finding.problems, out)
    failed = sum(bool(finding.problems) for finding in findings)
    skipped = sum(bool(finding.skipped) for finding in findings)
    out.print(f"Checks: {len(findings) - failed - skipped} passed, {failed} failed, {skipped} skipped.")


def print_submission(done: Submission, out: Console) -> None:
    if done.path:
        out.print(f"\nWrote {done.path}. Add it to a pull request.", soft_wrap=True)
    else:
        out.print("\nNo entry was written. Mend what failed and submit again; finished cells are kept.")


def print_checked(found: Sequence[Checked], out: Console) -> None:
    for checked in found:
        _print_verdict(" ".join([str(checked.path), *(f"({text})" for text in checked.remarks)]), checked.problems, out)
    failed, records = sum(bool(checked.problems) for checked in found), sum(len(c.records) for c in found)
    out.print(f"Files: {len(found) - failed} passed, {failed} failed. Records: {records}.")


def checked_json(found: Sequence[Checked]) -> list[dict[str, Any]]:
    return [
        {"path": str(c.path), "ids": [record.id for record in c.records], "problems": c.problems, "remarks": c.remarks}
        for c in found
    ]


def print_regression(found: Regression, out: Console) -> None:
    def show(value: float | str | None) -> str:
        return one_line(value) if isinstance(value, str) else number(value)

    moves = [move for move in found.moves if move.before is not None or not found.written]
    if moves:
        table = formats.table("cell", "what", "baseline", "now", "tolerance", left=2)
        for move in moves:
            table.add_row(one_line(move.cell), move.what, show(move.before), show(move.now), number(move.tolerance))
        out.print(table)
    if found.written:
        out.print(f"Wrote {found.written}, from {len(found.records)} cells.", soft_wrap=True)
    elif found.passed:
        out.print(f"All {len(found.records)} cells match the baseline.")
    else:
        count = len({move.cell for move in found.moves})
        out.print(f"Cells that don't match: {count}. If the change is meant and no cell failed, --update accepts it.")


def regression_json(found: Regression) -> dict[str, Any]:
    moves, written = [move.model_dump() for move in found.moves], found.written and str(found.written)
    return {"passed": found.passed, "moves": moves, "ids": [record.id for record in found.records], "written": written}


def _print_verdict(subject: str, problems: Sequence[str], out: Console) -> None:
    out.print(one_line(f"{'FAILED' if problems else 'ok':6}  {subject}"), soft_wrap=True)
    for problem in problems[:SHOWN_PROBLEMS]:
        out.print(f"        {one_line(problem)}", soft_wrap=True)
    if more := problems[SHOWN_PROBLEMS:]:
        out.print(f"        and {len(more)} more, which --json lists")
