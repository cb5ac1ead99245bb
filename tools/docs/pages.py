"""Puts the generated pages and pictures together."""

from functools import cache

import bench
from bench.ranking.board import Leaderboard
from bench.report.leaderboard.page import victims_svg

from . import ROOT
from .reference import api, commands, plugins
from .results import SMALL, readme_tables, results_tables, tutorial_tables, victim_named


def with_tables(page: str, tables: dict[str, str]) -> str:
    """Read a page, and put each table between the markers `<!-- NAME -->` and `<!-- /NAME -->`."""
    text = (ROOT / page).read_text(encoding="utf-8")
    for name, content in tables.items():
        before, start, rest = text.partition(f"<!-- {name} -->")
        _, end, after = rest.partition(f"<!-- /{name} -->")
        if not end:
            raise ValueError(f"{page} lacks the markers <!-- {name} --> and <!-- /{name} -->.")
        text = f"{before}{start}\n\n{content}\n\n{end}{after}"
    return text


@cache
def published() -> Leaderboard:
    return bench.leaderboard(ROOT / "leaderboards")


def pictures() -> dict[str, str]:
    """Map the path of each generated picture to its SVG, whose layout may differ with the installed fonts."""
    return {"docs/cost-of-a-copy.svg": victims_svg(victim_named(published(), SMALL)) or ""}


def pages() -> dict[str, str]:
    """Map the path of each page that is generated, wholly or in part, to its current text."""
    found = published()
    return {
        "docs/reference/api.md": "\n\n".join(api()) + "\n",
        "docs/reference/commands.md": "\n\n".join(commands()) + "\n",
        "docs/reference/plugins.md": "\n\n".join(plugins()) + "\n",
        "docs/results.md": with_tables("docs/results.md", results_tables(found)),
        "docs/tutorial.md": with_tables("docs/tutorial.md", tutorial_tables(found)),
        "README.md": with_tables("README.md", readme_tables(found)),
    }
