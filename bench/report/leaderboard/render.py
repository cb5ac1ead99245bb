"""Renders a leaderboard in the format that the user names, and writes it to a file."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench.common.errors import unknown_name
from bench.common.files import write_text
from bench.ranking.board import Leaderboard
from bench.report.leaderboard.documents import as_csv, as_latex, as_markdown
from bench.report.leaderboard.page import as_html, as_svg

FORMATS: dict[str, Callable[[Leaderboard], str]] = {
    "markdown": as_markdown,
    "csv": as_csv,
    "json": lambda found: found.model_dump_json(indent=2) + "\n",
    "latex": as_latex,
    "html": as_html,
    "static": partial(as_html, scripts=False),
    "svg": as_svg,
}
_ENDINGS = {"md": "markdown", "tex": "latex", "htm": "html"}


def format_of(name: str) -> str:
    """Return the key in `FORMATS` for a format's name or a file extension."""
    key = name.lower().removeprefix(".")
    if _ENDINGS.get(key, key) not in FORMATS:
        raise unknown_name("format or file ending", name, [*FORMATS, *_ENDINGS])
    return _ENDINGS.get(key, key)


def render_leaderboard(found: Leaderboard, format: str) -> str:
    """Return the leaderboard as text in a format: markdown, csv, json, latex, html, static or svg."""
    return FORMATS[format_of(format)](found)


def write_leaderboard(found: Leaderboard, path: Path, format: str) -> None:
    write_text(path, render_leaderboard(found, format), "Choose another --output.")
