"""Renders a leaderboard with its charts, as one HTML file that needs no network, or as one SVG picture."""

from base64 import b64encode
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from bench.common.errors import InputError
from bench.metrics.warnings import MEANINGS
from bench.ranking.board import Board, Leaderboard
from bench.records.tracks import TRACKS
from bench.report import formats
from bench.report.leaderboard import charts, text_tables, wording
from bench.report.record import facts, older_versions, score_rows

COLUMN_WIDTH = 76


def template(name: str) -> Template:
    loader = PackageLoader(__package__, "assets")
    templates = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.globals.update(charts=charts, formats=formats, text_tables=text_tables, wording=wording, tracks=TRACKS)
    return templates.get_template(name)


def as_html(found: Leaderboard, scripts: bool = True) -> str:
    """Render the leaderboard as an HTML page. Without `scripts`, the charts are pictures and there are no filters."""
    return template("page.html").render(
        **dict(found),
        vega=_vega() if scripts else None,
        picture=_picture,
        facts=facts,
        older_versions=older_versions,
        score_rows=score_rows,
        meanings=MEANINGS,
    )


def as_svg(found: Leaderboard) -> str:
    """Render the heat map of the board with the most defenses as SVG."""
    if not found.boards:
        raise InputError("A picture needs results of an attack that copies the model. Choose another format.")
    board = found.boards[0]
    title = f"Share of {TRACKS[board.track].copied} that each attack recovers"
    return titled(charts.heat_map(board), title, board, COLUMN_WIDTH * len(board.attacks))


def titled(chart: charts.Chart, title: str, board: Board, width: int) -> str:
    """Render a chart as SVG, with this title and with the board's setting as its subtitle."""
    heading = {"text": title, "subtitle": formats.one_line(wording.setting(board)), "anchor": "start"}
    return _render_svg({**chart, "title": heading}, width) + "\n"


def _render_svg(chart: charts.Chart, width: int) -> str:
    """Render a chart as SVG on a white background."""
    import vl_convert

    legend = {"orient": "bottom", "columns": 3}
    looks = {"view": {"stroke": None}, "axis": {"labelFontSize": 12}, "legend": legend, "text": {"fontSize": 13}}
    return vl_convert.vegalite_to_svg({**chart, "width": width, "padding": 12, "config": looks})


def _picture(chart: charts.Chart, width: int) -> str:
    return f"data:image/svg+xml;base64,{b64encode(_render_svg(chart, width).encode()).decode()}"


@cache
def _vega() -> str:
    import vl_convert

    return vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;").replace("</script", r"<\/script")
