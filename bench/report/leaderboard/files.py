"""Choosing a leaderboard's format, and writing it."""

from collections.abc import Callable
from pathlib import Path

from bench.errors import InputError, unknown
from bench.files import replacing
from bench.report.leaderboard.documents import as_csv, as_latex, as_markdown
from bench.report.leaderboard.page import as_html
from bench.scoring.standings import Leaderboard

FORMATS: dict[str, Callable[[Leaderboard], str]] = {
    "markdown": as_markdown,
    "csv": as_csv,
    "json": lambda found: found.model_dump_json(indent=2) + "\n",
    "latex": as_latex,
    "html": as_html,
}
_ENDINGS = {"md": "markdown", "tex": "latex", "htm": "html"}


def format_of(name: str) -> str:
    """A format by its name or its files' ending."""
    key = name.lower().removeprefix(".")
    if _ENDINGS.get(key, key) not in FORMATS:
        raise unknown("format or file ending", name, [*FORMATS, *_ENDINGS])
    return _ENDINGS.get(key, key)


def render_leaderboard(found: Leaderboard, format: str) -> str:
    """As markdown, csv, json, latex or html."""
    return FORMATS[format_of(format)](found)


def write_leaderboard(found: Leaderboard, path: Path, format: str) -> None:
    text = render_leaderboard(found, format)
    try:
        with replacing(path) as temporary:
            temporary.write_text(text, encoding="utf-8", newline="\n")
    except OSError as error:
        raise InputError(f"Can't write {path} ({error.strerror}). Choose another --output.") from error
