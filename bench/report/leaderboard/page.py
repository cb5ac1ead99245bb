"""A leaderboard as one HTML file that needs no network."""

from base64 import b64encode
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from bench.metrics.warnings import MEANINGS
from bench.ranking.board import Leaderboard
from bench.report import formats
from bench.report.leaderboard import charts, picture, sheets, wording
from bench.report.record import facts, score_rows


def as_html(found: Leaderboard, scripts: bool = True) -> str:
    """With no `scripts`, the charts are pictures."""
    loader = PackageLoader(__package__, "assets")
    templates = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return templates.get_template("page.html").render(
        boards=found.boards,
        games=found.games,
        vega=_vega() if scripts else None,
        picture=_picture,
        charts=charts,
        formats=formats,
        sheets=sheets,
        wording=wording,
        facts=facts,
        score_rows=score_rows,
        meanings=MEANINGS,
    )


def _picture(chart: charts.Chart, width: int) -> str:
    return f"data:image/svg+xml;base64,{b64encode(picture.drawn(chart, width).encode()).decode()}"


@cache
def _vega() -> str:
    import vl_convert

    return vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;").replace("</script", r"<\/script")
